from django.apps import AppConfig


class ShopConfig(AppConfig):
    name = "resilient_demo"
    verbose_name = "Shop"
    default_auto_field = "django.db.models.BigAutoField"
