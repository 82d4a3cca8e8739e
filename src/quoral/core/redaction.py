"""Keeps keys and passwords out of anything that is stored, logged or shown.

A secret is found by its value (it was given in code or is in the environment), by its shape, or by the name that it
follows. Names such as `password` and `x-api-key` always mean a secret. Names such as `key` and `token` are ordinary
words too, so their value is masked only in a URL's query or when it looks generated. So is a
generated value in a query, whatever its name. Every pass is linear in the text.
"""

import os
import re
from typing import Any

MASK = "[redacted]"
_MIN_SECRET_CHARS = 8
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE)$")
_USER_OPTION = r"(?<![\w-])(?:-[uU]|--(?:proxy-)?user)"
_CURL_USER = r"\bcurl\b[^\n]{0,256}?[ \"'](?:-[A-Za-z]{0,8}[uU]|--(?:proxy-)?user)"
_DATABASE_SCHEME = r"\b(?:postgres|mysql|mariadb|mssql|oracle|mongodb|redis|amqp)[\w+]{0,24}+"
"""In these addresses no path holds an `@`, so digits and a slash before one are a password, not a port."""
# The long patterns are compiled at their first use, because that takes milliseconds.
# An alternative has one group at most, which is the text to keep before the secret.
_SECRET_SHAPE = (
    r"(://?[^/\s:@]{0,256}+:)[^\s/]{1,256}(?=@)"
    r"|(://[^/\s:@\[]{0,256}+:)(?!\d{1,5}+[/?#])[^\s@\"'<>]{1,256}+(?=@)"
    rf"|({_DATABASE_SCHEME}://[^/\s:@\[]{{0,256}}+:)(?!\d{{1,5}}+/[\w-]*+\?)[^\s@\"'<>]{{1,256}}+(?=@)"
    r"|(://)[\w-]{20,256}+(?=@)"
    r"|(\b[Bb]earer )(?![a-z]{1,15}\b(?![~+/=-]|\.\w))[\w.~+/=-]{8,}"
    r"|(/bot\d{1,20}+:|hooks\.slack\.com/[a-z]++/|discord(?:app)?\.com/api/webhooks/)[\w/-]++"
    rf"|({_USER_OPTION}(?:\\{{0,3}}[\"'], ?b?|[ =]?)\\{{0,3}}[\"'][^\s:\"']{{0,256}}+:)[^\n\"']++"
    rf"|((?<![\w-])(?:-[uU] ?|--(?:proxy-)?user[ =])[^\s:\"']{{0,256}}+:)(?!//|\d{{1,5}}+(?!\S))[^\s\"']++"
    rf"|({_CURL_USER}[\"', =]{{0,3}}[\"'][^\s:\"']{{0,256}}+:)[^\n\"']++"
    rf"|({_CURL_USER}[ =]?[^\s:\"']{{0,256}}+:)(?!//)[^\s\"']++"
    r"|(\bredis-cli\b[^\n]{0,256}?[ \"']-a[\"', ]{1,4})[^\s\"']++"
    r"|(\b(?:docker|podman|helm|az)\b[^\n]{0,16}?\blogin\b[^\n]{0,256}?[ \"']-p[\"', =]{1,4})[^\s\"']++"
    r"|(\b(?:mysql\w{0,8}|mariadb|sshpass)\b[^\n]{0,256}?[ \"']-p)[^\s\"']++"
    r"|(\bmongo(?:sh|dump|restore|export|import)\b[^\n]{0,256}?[ \"']-p[\"', =]{1,4})[^\s\"']++"
    r"|(\bsshpass[\"', ]{1,4}-p[\"', ]{1,4})[^\s\"']++"
    r"|([Aa]uth(?:[\"']?: ?| ?= ?)?[(\[]b?[\"'][^\n\"']{0,256}+[\"'], ?b?[\"'])[^\n\"']++"
    r"|\b(?:sk-[\w*-]{8,}|(?:AIza|gh[pousr]_|github_pat_|glpat-|gsk_|xox[abprs]-|[sr]k_live_)[\w-]{16,})"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}\b)"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
)
_NAME = (
    r"(?<![\w-])(?P<name>[\w-]++)(?: provided| is(?=:? ))?"
    r"(?:(?P<assigns>\\{0,3}[\"']?\]? {0,8}(?:=>|=(?!=)|:(?!:|//)) {0,8}|%3[Dd]|>)"
    r"|(?P<pair>\\{0,3}[\"'], ?)(?=b?\\{0,3}[\"'])| )"
)
_ALWAYS_SECRET = (
    r"(?:pass(?:word|wd|phrase)|pwd|(?:db|admin|root|user)(?:pw|pass)|authorization|cookie|.secret"
    r"|(?:api|access|account|app|auth|client|encryption|license|master|private|secret|signing|subscription)key"
    r"|(?:access|api|auth|bearer|bot|id|private|refresh|security|session)token)$"
)
_OFTEN_SECRET = re.compile(r"(?:key|token|secret|credentials?|signature|sessionid)$")
_SECRET_LAST_WORD = re.compile(r"(?:(?i:(?:^|[_-])(?:auth|sig|pass|pw|jwt))|[a-z](?:Auth|Sig|Pass|Pw|Jwt))$")
_REFUSED_INPUT = re.compile(r"(?m)^(?P<field>\S++)\n  [^\n]*? input_value=(?P<value>[^\n]*?)(?=, input_type=|$)")
"""Pydantic names a field on one line, and quotes its value on the next."""
_NEVER_SECRET = re.compile(r"(?:cache|foreign|idempotency|partition|primary|public|sort|vote)key$")
_QUOTED = r"""b?(?:\\{1,3}["']((?:(?!\\{1,3}["']).)*+)|"((?:\\.|[^"\n])*+)|'((?:\\.|[^'\n])*+))|\{([^}\n"']*+)"""
_IN_QUERY = re.compile(r"[^\s&\"'<>]*")
_IN_CONNECTION_STRING = re.compile(r"[^;\n]*")
_BEFORE_NEXT_SETTING = re.compile(r"[^;\n]{0,256}+(?=; ?\w[\w ]{0,32}=)")
_HEADER = re.compile(r"[^\n\"']*")
_WORD = re.compile(r"(?:(?!</)\S)*")
_GENERATED = re.compile(r"""(?:b?\\{0,3}["'])?(?:(?=[\w.~+/=%-]{0,63}\d)[\w.~+/=%-]{8}|[A-Za-z+/=-]{20})""")
_GENERATED_IN_QUERY = re.compile(r"(?=[\w.~+/%-]{0,63}[A-Za-z]\d)(?=[\w.~+/%-]{0,63}?[^\W_]{16})[\w.~+/=%-]++")
"""A long run of letters and digits. Dates, UUIDs and model names have shorter runs."""
_PAIR_START = re.compile(r"""\(b?\\{0,3}["']$""")
_NO_VALUE = frozenset({"", "None", "null", "true", "false", "True", "False"})
_known: set[str] = set()


def keep_secret(secret: str) -> None:
    """Mask `secret` from now on. For keys that were given in code, which the environment does not show."""
    if len(secret) >= _MIN_SECRET_CHARS:
        _known.add(secret)


def is_secret_name(name: str) -> bool:
    """Whether a field, header or variable with this name may hold a secret."""
    letters = _letters(name)
    is_often = _OFTEN_SECRET.search(letters) and not _NEVER_SECRET.search(letters)
    return bool(is_often or re.search(_ALWAYS_SECRET, letters) or _SECRET_LAST_WORD.search(name[-32:]))


def redact(text: str) -> str:
    """Mask known keys, secret environment values, text shaped like a key, and values that have a secret's name."""
    from_environment = (os.environ.get(name, "") for name in os.environ if _SECRET_VARIABLE.search(name))
    for secret in sorted((*_known, *from_environment), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_CHARS:
            text = text.replace(secret, MASK)
    text = re.sub(_SECRET_SHAPE, lambda found: (found[found.lastindex] if found.lastindex else "") + MASK, text)
    return _mask_named(_REFUSED_INPUT.sub(_mask_refused_input, text))


def redact_json(value: Any, name: str = "") -> Any:
    """`redact` for every string in a JSON value. A string is also masked for the name of its field."""
    if isinstance(value, dict):
        return {field: redact_json(inner, field) for field, inner in value.items()}
    if isinstance(value, list):
        return [redact_json(inner, name) for inner in value]
    if not isinstance(value, str):
        return value
    is_secret = is_secret_name(name) and (re.search(_ALWAYS_SECRET, _letters(name)) or _GENERATED.match(value))
    return MASK if is_secret else redact(value)


def _letters(name: str) -> str:
    """The end of a name, the same for `api_key`, `API-Key` and `apiKey`."""
    return name[-32:].lower().replace("_", "").replace("-", "")


def _mask_refused_input(found: re.Match[str]) -> str:
    if not is_secret_name(found["field"].rpartition(".")[2]):
        return found[0]
    return found.string[found.start() : found.start("value")] + MASK


def _mask_named(text: str) -> str:
    parts, copied, position = [], 0, 0
    names = re.compile(_NAME)
    while found := names.search(text, position):
        position = found.end()
        if span := _secret_after(found):
            position = max(position, span[1])
            if text[span[0] : span[1]] not in _NO_VALUE:
                parts += [text[copied : span[0]], MASK]
                copied = span[1]
    return "".join([*parts, text[copied:]])


def _secret_after(found: re.Match[str]) -> tuple[int, int] | None:
    """Where the value after a name is, if it is a secret. A value that is scanned to its end is always given."""
    text, start = found.string, found.end()
    before = text[found.start() - 1 : found.start()]
    is_in_query = before in ("?", "&") and found["assigns"] == "="
    if not is_secret_name(found["name"]):
        generated = _GENERATED_IN_QUERY.match(text, start) if is_in_query else None
        return generated.span() if generated else None
    name = _letters(found["name"])
    is_assigned = found["assigns"] not in (None, ">") or (found["assigns"] == ">" and before == "<")
    is_pair = found["pair"] and _PAIR_START.search(text, max(0, found.start() - 6), found.start())
    is_password = re.search(_ALWAYS_SECRET, name) or found["name"].endswith(("_PASS", "_PW"))
    is_certain = is_password and (is_assigned or is_pair or found["name"].startswith("--"))
    if not (is_in_query or is_certain or _GENERATED.match(text, start)):
        return None
    if quoted := re.compile(_QUOTED).match(text, start):
        return quoted.span(quoted.lastindex or 0)
    if is_in_query:
        form = _IN_QUERY
    elif is_certain and name.endswith(("authorization", "cookie")):
        form = _HEADER
    elif before == ";" or (found["assigns"] == "=" and _BEFORE_NEXT_SETTING.match(text, start)):
        form = _IN_CONNECTION_STRING
    else:
        form = _WORD
    value = form.match(text, start)
    assert value is not None
    return start, start + len(value[0].rstrip(",.;)}\"'") or value[0])
