import time

import pytest
from msgspec import json

from quoral.core.error_records import record_error
from quoral.core.redaction import redact, redact_json

SECRET = "Vb7" + "xQ2m" * 5
FORMS = [
    "Client error '403 Forbidden' for url 'https://host/v1/models?key=@&alt=json'",
    "GET /feed?page=2&access_token=@",
    "https://host/blob?sv=2020&sig=@",
    "https://host/o?X-Amz-Signature=@",
    "next=%2Fv1%3Fapi_key%3D@",
    "https://@@host/repo.git",
    "headers={'x-api-key': '@', 'accept': '*/*'}",
    '{"client_secret":"@"}',
    r'"{\"apiKey\": \"@\"}"',
    "[(b'x-goog-api-key', b'@')]",
    "X-Auth-Token: @",
    "Ocp-Apim-Subscription-Key: @",
    "Authorization: Basic @",
    "authorization: Token @",
    "Cookie: theme=dark; sid=@",
    "Server=db;User Id=app;Password=two words @;Encrypt=true",
    "Driver=x;PWD={a;@}",
    "AccountName=a;AccountKey=@==;",
    "AWS_SECRET_ACCESS_KEY=@",
    "Settings(db_password='it is @')",
    "password = @",
    "Command '['tool', '--token', '@']' returned 1",
    "tool --password @",
    "<password>@</password>",
    "Incorrect API key provided: @.",
    "invalid token @",
    "rejected AIza@",
    "X-Auth: @",
    "smtpPass=@",
    "Password=my @ pw;Server=x",
    "https://host/weather?q=Oslo&appid=@",
    "/callback?code=@",
    "API key is @",
    "https://api.telegram.org/bot123456:@/sendMessage",
    "https://hooks.slack.com/services/T0/B0/@",
    "https://discord.com/api/webhooks/1/@",
    "eyJhbGciOiJI.eyJzdWIiOiIx.@",
    "-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----",
]


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_masked_in_a_message_a_cause_and_a_detail(form):
    text = form.replace("@", SECRET, 1)
    error = RuntimeError(text)
    error.request, error.authorization, error.__cause__ = text, SECRET, OSError(text)
    assert SECRET[:8].encode() not in json.encode(record_error(error))
    assert redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "password=cat",
        "?key=cat",
        "{'api_key': 'cat'}",
        "--password cat",
        "DB_PASS=cat",
        "Command '['curl', '-u', 'bob:cat', 'host']' returned 1",
        "curl -u bob:cat host",
        "curl -ubob:cat host",
        "curl --user 'bob:cat' host",
        "curl --proxy-user=bob:cat host",
        "mysql -h db -pcat",
        "['sshpass', '-p', 'cat']",
        'get(url, auth=("bob", "cat"))',
        "HTTPBasicAuth('bob', 'cat')",
        "[(b'x-api-key', b'cat')]",
        "db.password\n  String is too short [type=string_too_short, input_value=cat, input_type=str]",
    ],
)
def test_a_short_secret_is_masked_where_the_name_leaves_no_doubt(text):
    assert redact(text) == text.replace("cat", "[redacted]")


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=4096000000, input_tokens: 12345678",
        "KeyError: 'customer_12345678'",
        "Unexpected token: } in line 3",
        "The key: brevity. The secret is practice, and the password was wrong.",
        "sorted(rows, key=len)",
        "idempotency_key=0123456789abcdef",
        "api_key=None",
        "the bearer certificate expired",
        "https://host:8000/v1?page=2",
        "/v1?api-version=2024-10-01-preview&id=123e4567-e89b-12d3-a456-426614174000&since=1700000000000000",
        "missing columns: ['password', 'email']",
        "python -u main.py; sort -u names; first_pass=3; bypass=12345678; the password is wrong",
        "age\n  Input should be a valid integer [type=int_parsing, input_value='x', input_type=str]",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


def test_a_field_is_masked_for_its_name():
    notes = {"headers": {"X-Api-Key": "cat"}, "token": SECRET, "key": "billing", "tokens": 5}
    assert redact_json(notes) == {**notes, "headers": {"X-Api-Key": "[redacted]"}, "token": "[redacted]"}


@pytest.mark.parametrize(
    "unit",
    [
        *("a", "key=", "key ", "key='", "pwd={", "pwd=)", ";pwd=)", "?key=.", "://a:", "eyJ-", "Bearer ", "\\", " "),
        *("curl -s", "redis-cli ", "docker login ", "://a:b/"),
        *("-u ", "mysql ", "auth=('", "?a=1", "a\n  ", " input_value=", "'pwd', "),
    ],
)
def test_masking_takes_linear_time(unit):
    began = time.process_time()
    redact(unit * (100_000 // len(unit)))
    assert time.process_time() - began < 1


def test_a_traceback_has_the_users_frames_and_no_secret_or_variable():
    def connect(password):
        json.decode(b"{")

    def step():
        customer = "Ada" + "Lovelace"
        connect(password="written-in-the-source") or customer

    with pytest.raises(ValueError) as caught:
        step()
    shown = record_error(caught.value).format_traceback()
    assert [line.rpartition(" ")[2] for line in shown.splitlines() if "File" in line][1:] == ["step", "connect"]
    assert 'connect(password="[redacted]")' in shown
    assert "AdaLovelace" not in shown
    assert "in connect" in record_error(caught.value).restore().__notes__[0]


def test_installed_code_of_the_users_own_is_in_a_traceback_and_the_libraries_that_it_calls_are_not():
    def installed(package, source, **names):
        exec(compile(source, f"/env/site-packages/{package}/main.py", "exec"), names := {"__name__": package, **names})
        return names["run"]

    step = installed("shop", "def run(): send()", send=installed("client", "def run(): raise OSError"))
    with pytest.raises(OSError) as caught:
        step()
    error = caught.value.with_traceback(caught.tb.tb_next)
    assert record_error(error).traceback == '  File "/env/site-packages/shop/main.py", line 1, in run'


@pytest.mark.parametrize(
    "form",
    [
        *("curl -su bob:{}", "curl -sSu bob:{} host", "['curl', '-su', 'bob:{}']", "curl -su 'bob:a {}'"),
        *("postgres://u:a/{}@h", "DB_PW={}", "redis-cli -h db -a {}", "['docker', 'login', '-u', 'bob', '-p', '{}']"),
        *("mongosh -u b -p {}", "mongodump -p {}", "['mongosh', '-p', '{}']", "dbpw={}", "ROOTPW: {}", "dbpass={}"),
    ],
)
@pytest.mark.parametrize("secret", ["k9" + "Zq7" * 6, "1234"])
def test_a_password_in_a_command_or_an_address_is_masked(form, secret):
    assert redact(form.format(secret)) == form.format("[redacted]").replace(":a [", ":[").replace("a/[", "[")


@pytest.mark.parametrize("scheme", ["amqp", "postgresql+psycopg", "rediss"])
@pytest.mark.parametrize("password", ["a/b!", "12/b", "12/b$c", "a/b?c#d"])
def test_a_password_with_a_slash_is_masked_whole(scheme, password):
    assert redact(f"{scheme}://u:{password}@h") == f"{scheme}://u:[redacted]@h"


@pytest.mark.parametrize(
    "text",
    [
        *("docker run -u 1000:1000 -p 80:80 app", "http://host:8080/users/ann@example.com"),
        *("postgres://host:5432/db?user=ann@example.com", "docker run --name mongo -p 27017:27017 mongo"),
    ],
)
def test_user_ids_and_ports_are_not_passwords(text):
    assert redact(text) == text
