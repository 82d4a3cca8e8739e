"""A decision model as a backend. An arbiter's question goes to it as one yes-or-no decision."""

from typing import cast

from msgspec import json
from pydantic_ai import ModelResponse, ModelSettings, TextPart
from pydantic_ai.models.decision import DecisionModel, DecisionModelSettings, DecisionRequest, NoulAnswer, NoulQuestion

from quoral.flow.agents import ModelArbiter
from quoral.models.agents.judges import Verdict
from quoral.models.exchange import Fault, Progress, Prompt, Request
from quoral.models.providers.provider import ProviderBackend
from quoral.models.providers.translation import to_binary


class DecisionBackend(ProviderBackend):
    async def _respond(self, request: Request, settings: ModelSettings, progress: Progress) -> ModelResponse:
        progress.is_streamed = False
        settings.pop("max_tokens", None)  # It writes no text, so there is nothing to cap.
        if request.question is None:
            return await super()._respond(request, settings, progress)
        model = cast(DecisionModel[object], self.model)
        prompt = cast(Prompt, request.messages[0])
        decision = DecisionRequest(
            state={"instructions": cast(ModelArbiter, request.step).prompt, **json.decode(prompt.text)},
            questions={"verdict": NoulQuestion(instructions=request.question)},
            images=tuple(to_binary(file) for file in prompt.files if file.media_type.startswith("image/")),
        )
        decided = await model.decide(decision, cast(DecisionModelSettings, {**(model.settings or {}), **settings}))
        answer = decided.answers.get("verdict")
        if not isinstance(answer, NoulAnswer):
            raise Fault("transient", "the response holds no decision", is_billed=True)
        verdict = json.encode(Verdict(answer.noul > 0.5, f"P(yes) is {answer.noul:.3f}")).decode()
        return ModelResponse(
            [TextPart(verdict)], usage=decided.usage, model_name=decided.model_name, provider_name=model.system
        )
