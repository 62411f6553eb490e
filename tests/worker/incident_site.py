"""The project's web side, under a content security policy that allows nothing inline and nothing foreign."""

from tests.project import app  # noqa: F401  # A project imports its Celery app in its web processes too.
from tests.urls import urlpatterns  # noqa: F401


def strict_policy(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return middleware
