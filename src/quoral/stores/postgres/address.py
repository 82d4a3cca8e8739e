"""A PostgreSQL address, split into what the driver needs and what may be shown."""

import os
import re
from urllib.parse import parse_qsl, quote, unquote, urlencode

from quoral.core.errors import ConfigurationError
from quoral.core.redaction import MASK, keep_secret

DEFAULT_SCHEMA = "quoral"

_HOST = r"(?:\[[^\]@]+\]|[^\[\]:/?#@,]*)(?::\d{1,5})?"
_ADDRESS = re.compile(
    r"(?P<scheme>\w+://)(?:(?P<user>[^\[\]:/?#@]*)(?::(?P<password>[^\[\]/?#@]*))?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^?#@]*)?)(?:\?(?P<query>\w+=[^&#@]*(?:&\w+=[^&#@]*)*))?"
)


class PostgresAddress:
    """Any libpq URL, with one more parameter: `schema`."""

    def __init__(self, text: str) -> None:
        # The driver would quote the pieces of a password that it mistook for a port or a parameter.
        found = _ADDRESS.fullmatch(text.strip())
        if found is None:
            raise ConfigurationError(
                "a PostgreSQL address has the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE. "
                "Percent-encode any of / ? # @ & [ ] in a name or password, or set PGPASSWORD instead"
            )
        options = dict(parse_qsl(found["query"] or ""))
        public = {name: value for name, value in options.items() if "password" not in name.lower()}
        self.schema = options.pop("schema", DEFAULT_SCHEMA)
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", self.schema):
            raise ConfigurationError("schema= takes up to 63 lower-case letters, digits and underscores")
        self.dsn = found.string[: found.end("place")] + _query(options)
        user = f"{found['user']}@" if found["user"] else ""
        self.shown = f"{found['scheme']}{user}{found['place']}{_query(public)}"
        password = found["password"] or ""
        given = (password, unquote(password), options.get("password"), options.get("sslpassword"))
        # Masking a word that errors show anyway, such as the user's name, would give away that it is the password.
        plain = f"{self.shown} password"
        self._secrets = [secret for secret in (*given, os.environ.get("PGPASSWORD")) if secret and secret not in plain]
        for secret in self._secrets:
            keep_secret(secret)

    def mask(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text


def _query(options: dict[str, str]) -> str:
    return f"?{urlencode(options, safe='/', quote_via=quote)}" if options else ""
