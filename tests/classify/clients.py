"""One call through each real HTTP library, with its own retries off. A missing library skips the test."""

import asyncio
import urllib.request
import xmlrpc.client
from functools import cache, partial

from pytest import importorskip  # noqa: PT013


def with_requests(url, timeout):
    importorskip("requests").get(url, timeout=timeout).raise_for_status()


def with_urllib3(url, timeout):
    urllib3 = importorskip("urllib3")
    with urllib3.PoolManager() as pool:
        pool.request("GET", url, timeout=timeout, retries=urllib3.Retry(0, status_forcelist=range(400, 600)))


def with_urllib(url, timeout):
    with urllib.request.urlopen(url, timeout=timeout) as response:
        response.read()


def with_httpx(url, timeout, library="httpx"):
    importorskip(library).get(url, timeout=timeout).raise_for_status()


def with_async_httpx(url, timeout):
    async def call():
        async with importorskip("httpx").AsyncClient(timeout=timeout) as client:
            (await client.get(url)).raise_for_status()

    asyncio.run(call())


def with_aiohttp(url, timeout):
    aiohttp = importorskip("aiohttp")

    async def call():
        limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        async with aiohttp.ClientSession(timeout=limits, raise_for_status=True) as session:
            await (await session.get(url)).read()

    asyncio.run(call())


@cache
def _aws_session():
    return importorskip("botocore.session").get_session()


def aws_options(url, timeout):
    config = importorskip("botocore.config").Config(
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"total_max_attempts": 1},
        defaults_mode="legacy",
    )
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    return {"region_name": "us-east-1", "endpoint_url": url, "config": config, **keys}


def aws_client(service, url, timeout):
    return _aws_session().create_client(service, **aws_options(url, timeout))


def with_botocore(url, timeout):
    aws_client("dynamodb", url, timeout).list_tables()


def with_stripe(url, timeout):
    stripe = importorskip("stripe")
    stripe.enable_telemetry = False
    http = stripe.RequestsClient(timeout=timeout)
    client = stripe.StripeClient(
        "dummy", base_addresses={"api": url}, max_network_retries=0, http_client=http
    )
    client.raw_request("get", "/v1/balance")


def with_openai(url, timeout, stream=False):
    with importorskip("openai").OpenAI(
        api_key="dummy", base_url=url, timeout=timeout, max_retries=0
    ) as client:
        list(client.chat.completions.create(model="any", messages=[], stream=stream))


def with_anthropic(url, timeout, stream=False):
    library = importorskip("anthropic")
    with library.Anthropic(api_key="dummy", base_url=url, timeout=timeout, max_retries=0) as client:
        list(client.messages.create(model="any", max_tokens=1, messages=[], stream=stream))


def with_google(url, timeout):
    response = importorskip("requests").get(url, timeout=timeout)
    raise importorskip("google.api_core.exceptions").from_http_response(response)


def with_slack(url, timeout):
    importorskip("slack_sdk").WebClient("dummy", base_url=url, timeout=timeout, retry_handlers=[]).api_test()


def with_twilio(url, timeout):
    http = importorskip("twilio.http.http_client").TwilioHttpClient(timeout=timeout)
    client = importorskip("twilio.rest").Client("AC1", "dummy", http_client=http)
    client.api.base_url = url
    client.messages.create(to="+15005550006", from_="+15005550006", body="hello")


def with_elasticsearch(url, timeout):
    with importorskip("elasticsearch").Elasticsearch(url, request_timeout=timeout, max_retries=0) as client:
        client.info()


def with_xmlrpc(url, _timeout):
    with xmlrpc.client.ServerProxy(url) as server:
        server.ping()


GENERAL = {
    "requests": with_requests,
    "urllib3": with_urllib3,
    "urllib": with_urllib,
    "httpx": with_httpx,
    "async httpx": with_async_httpx,
    "httpx2": partial(with_httpx, library="httpx2"),
    "aiohttp": with_aiohttp,
}
ALL = GENERAL | {
    "botocore": with_botocore,
    "stripe": with_stripe,
    "openai": with_openai,
    "anthropic": with_anthropic,
    "google": with_google,
}
# No rule names these libraries.
UNLISTED = {
    "slack": with_slack,
    "twilio": with_twilio,
    "elasticsearch": with_elasticsearch,
    "xmlrpc": with_xmlrpc,
}
