"""Where Temporal is. Its own profiles and `TEMPORAL_*` variables give the namespace, TLS and API key."""

import asyncio
import os
import re

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError

from quoral.core.error_records import message_of
from quoral.core.errors import ConfigurationError
from quoral.core.redaction import keep_secret, redact

CONNECT_SECONDS = 10
_SYSTEM_ERROR = re.compile(r'Os \{[^{}]* message: "([^"]+)" \}')
"""The cause, deep inside the SDK's dump of a Rust error."""


class Server:
    def __init__(self, address: str | None) -> None:
        self.task_queue = os.environ.get("TEMPORAL_TASK_QUEUE") or "quoral"
        try:
            self._config = ClientConfig.load_client_connect_config()
        except (RuntimeError, OSError, ValueError) as error:
            # The lines after the first quote the file, which may hold a key.
            reason = message_of(error).partition("\n")[0]
            raise ConfigurationError(f"Temporal's configuration cannot be read: {reason}") from None
        keep_secret(self._config.get("api_key", ""))
        self._config["target_host"] = address or self._config.get("target_host", "")
        if not self._config["target_host"]:
            raise ConfigurationError("Temporal has no address: give temporal='HOST:PORT', or set TEMPORAL_ADDRESS")

    async def connect(self) -> Client:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                client = await Client.connect(**self._config)
                await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
        except (RuntimeError, RPCError, OSError, ValueError) as error:
            raise self.explain(error) from None
        return client

    def explain(self, error: BaseException) -> ConfigurationError:
        reason = message_of(error) or "it did not answer in time"
        if cause := _SYSTEM_ERROR.search(reason):
            reason = cause[1]
        return ConfigurationError(f"Temporal at {redact(self._config['target_host'])} cannot be used: {reason}")
