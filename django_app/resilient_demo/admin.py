from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.http import HttpRequest

from resilient_demo.models import Order, Product

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

admin.site.site_header = admin.site.site_title = "celery-resilient demo"
admin.site.index_template = "resilient_demo/index.html"


class ShopAdmin(ModelAdmin):
    """Jobs refer to these rows, so none can be deleted."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False


@admin.register(Product)
class ProductAdmin(ShopAdmin):
    list_display = ("name", "sku", "cents", "stock")
    readonly_fields = ("name", "stock")
    ordering = ("name",)


@admin.register(Order)
class OrderAdmin(ShopAdmin):
    list_display = ("__str__", "product", "status", "review_asked", "placed_at")
    list_filter = ("status", "product")
    readonly_fields = ("product", "status", "review_asked")
