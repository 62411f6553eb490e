"""One call through each real client library, with its own retries off. A missing library skips the test."""

import asyncio
import io
import urllib.request
import xmlrpc.client
from contextlib import closing
from functools import cache, partial
from unittest import mock

from pytest import importorskip  # noqa: PT013

from tests.classify.support import LONG, SHORT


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


def with_pycurl(url, timeout):
    pycurl = importorskip("pycurl")
    with closing(pycurl.Curl()) as curl:
        curl.setopt(pycurl.URL, url)
        curl.setopt(pycurl.TIMEOUT_MS, int(timeout * 1000))
        curl.setopt(pycurl.FAILONERROR, True)
        curl.setopt(pycurl.WRITEDATA, io.BytesIO())
        curl.perform()


def with_tornado(url, timeout, module="simple_httpclient", name="SimpleAsyncHTTPClient"):
    engine = getattr(importorskip(f"tornado.{module}"), name)
    with closing(importorskip("tornado.httpclient").HTTPClient(engine)) as client:
        client.fetch(url, connect_timeout=timeout, request_timeout=1.5 * timeout)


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


def s3(url, timeout=LONG):
    return importorskip("boto3").client("s3", **aws_options(url, timeout))


def with_bedrock_stream(url, timeout):
    client = aws_client("bedrock-runtime", url, timeout)
    list(client.invoke_model_with_response_stream(modelId="any", body=b"{}")["body"])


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


def with_google_auth(url, _timeout):
    credentials = importorskip("google.oauth2.credentials")
    user = credentials.Credentials(None, "dummy", token_uri=url, client_id="dummy", client_secret="dummy")
    # Its own retries cannot be switched off.
    with mock.patch("google.auth._exponential_backoff.time"):
        user.refresh(importorskip("google.auth.transport.requests").Request())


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


def with_pymongo(port):
    with importorskip("pymongo").MongoClient("127.0.0.1", port, serverSelectionTimeoutMS=200) as client:
        client.admin.command("ping")


def with_paramiko(port):
    with importorskip("paramiko").SSHClient() as client:
        client.connect("127.0.0.1", port, "user", "dummy", allow_agent=False, look_for_keys=False)


def with_kafka(port):
    importorskip("kafka").KafkaProducer(
        bootstrap_servers=f"127.0.0.1:{port}", bootstrap_timeout_ms=SHORT * 1000
    )


GENERAL = {
    "requests": with_requests,
    "urllib3": with_urllib3,
    "urllib": with_urllib,
    "httpx": with_httpx,
    "async httpx": with_async_httpx,
    "httpx2": partial(with_httpx, library="httpx2"),
    "aiohttp": with_aiohttp,
    "pycurl": with_pycurl,
    "tornado": with_tornado,
    "tornado on curl": partial(with_tornado, module="curl_httpclient", name="CurlAsyncHTTPClient"),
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
