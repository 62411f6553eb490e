"""What the shop sells, and what was bought."""

from typing import ClassVar

from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=50, unique=True)
    sku = models.CharField("SKU", max_length=20, help_text="The code by which the ERP knows this product.")
    cents = models.PositiveIntegerField("price in cents")
    stock = models.IntegerField(default=10_000)

    objects: ClassVar[models.Manager["Product"]] = models.Manager()

    def __str__(self) -> str:
        return self.name


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        ACCEPTED = "accepted"
        RESERVED = "reserved"
        DELIVERED = "delivered"
        REFUNDED = "refunded"

    product = models.ForeignKey(Product, models.PROTECT)
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)
    review_asked = models.BooleanField(default=False)
    placed_at = models.DateTimeField(auto_now_add=True)

    objects: ClassVar[models.Manager["Order"]] = models.Manager()

    def __str__(self) -> str:
        return f"order-{self.pk}"

    def move_to(self, status: Status, only_from: Status | None = None) -> bool:
        row = Order.objects.filter(pk=self.pk)
        return bool((row.filter(status=only_from) if only_from else row).update(status=status))

    def reserve(self) -> int:
        """Take the product from the stock, and return its price at this moment."""
        self._change_stock(-1)
        self.move_to(Order.Status.RESERVED)
        return int(self.product.cents)

    def release(self) -> None:
        self._change_stock(+1)
        self.move_to(Order.Status.REFUNDED)

    def _change_stock(self, change: int) -> None:
        Product.objects.filter(order=self).update(stock=models.F("stock") + change)
