from django.contrib import admin
from django.urls import path

from resilient_demo import views

staff = admin.site.admin_view

urlpatterns = [
    path("", staff(views.tour), name="tour"),
    path("erp/off/", staff(views.switch), {"down": True}, name="erp-off"),
    path("erp/on/", staff(views.switch), {"down": False}, name="erp-on"),
    path("buy/<int:product_id>/", staff(views.buy), name="buy"),
    path("approve/<uuid:job_id>/", staff(views.decide), {"approved": True}, name="approve"),
    path("refuse/<uuid:job_id>/", staff(views.decide), {"approved": False}, name="refuse"),
    path("admin/", admin.site.urls),
]
