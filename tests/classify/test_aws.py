import json

import pytest

from tests.classify import clients
from tests.classify.support import (
    LONG,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    answering,
    exception_event,
    judged,
    s3_error,
)


def s3(port):
    return clients.s3(f"http://127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("status", "code", "verdict"), [(503, "SlowDown", TRANSIENT), (403, "AccessDenied", PERMANENT)]
)
def test_upload_file_is_judged_by_the_error_that_it_wraps(status, code, verdict, tmp_path):
    (tmp_path / "empty").touch()
    with s3_error(status, code) as port:
        assert judged(s3(port).upload_file, tmp_path / "empty", "bucket", "key").verdict is verdict


def test_a_download_that_is_cut_off_is_transient(tmp_path):
    with answering(200, {"Content-Length": "99", "ETag": '"1"'}) as port:
        assert judged(s3(port).download_file, "bucket", "key", tmp_path / "file").verdict is TRANSIENT


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("ConditionalRequestConflict", TRANSIENT),
        ("OperationAborted", TRANSIENT),
        ("BucketNotEmpty", PERMANENT),
    ],
)
def test_an_s3_conflict_is_transient_only_when_it_is_with_another_request(code, verdict):
    with s3_error(409, code) as port:
        assert judged(s3(port).put_object, Bucket="bucket", Key="key").verdict is verdict


@pytest.mark.parametrize(
    ("reasons", "verdict"),
    [
        (["None", "TransactionConflict"], TRANSIENT),
        (["ThrottlingError", "ProvisionedThroughputExceeded"], TRANSIENT),
        (["TransactionConflict", "ConditionalCheckFailed"], PERMANENT),
        (["None"], PERMANENT),
    ],
)
def test_a_cancelled_dynamodb_transaction_is_transient_if_every_reason_is(reasons, verdict):
    body = {"__type": "TransactionCanceledException", "CancellationReasons": [{"Code": r} for r in reasons]}
    with answering(400, body=json.dumps(body)) as port:
        client = clients.aws_client("dynamodb", f"http://127.0.0.1:{port}", LONG)
        assert judged(client.transact_write_items, TransactItems=[{}]).verdict is verdict


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("throttlingException", TRANSIENT),
        ("serviceUnavailableException", TRANSIENT),
        ("internalServerException", TRANSIENT),
        ("modelStreamErrorException", TRANSIENT),
        ("modelTimeoutException", TIMEOUT),
        ("validationException", None),
    ],
)
def test_bedrocks_code_decides_in_mid_stream(code, verdict):
    with answering(200, body=exception_event(code)) as port:
        assert judged(clients.with_bedrock_stream, f"http://127.0.0.1:{port}", LONG).verdict is verdict
