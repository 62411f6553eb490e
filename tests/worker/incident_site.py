"""The project's web side, under a content security policy that allows nothing inline and nothing foreign."""

from tests.urls import urlpatterns  # noqa: F401


def strict_policy(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return middleware
