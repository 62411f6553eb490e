"""Hide secrets in text and in task arguments before they are shown or logged."""

from celery_resilient.masking.arguments import Masked, mask_arguments
from celery_resilient.masking.names import looks_secret
from celery_resilient.masking.text import MASK, mask_text

__all__ = ["MASK", "Masked", "looks_secret", "mask_arguments", "mask_text"]
