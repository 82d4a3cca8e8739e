"""Hooks collect each branch's answer, stand in for a branch that fails, and add both to a later prompt."""

from pydantic import BaseModel

from quoral import Agent, App, Context, Workflow, start
from quoral.testing import Reply, ScriptedModel


class Code(BaseModel):
    text: str


class Payload(BaseModel):
    sections: dict[str, str] = {}


def keep(answer: str, context: Context[None, Payload]) -> None:
    context.state.sections[context.step.name] = answer


def excuse(error: Exception, context: Context[None, Payload]) -> str:
    context.meta(failed=type(error).__name__)
    keep("not available", context)
    return "not available"


def add_sections(prompt: str, context: Context[None, Payload]) -> str:
    return "\n".join([prompt, *(f"## {name}: {text}" for name, text in context.state.sections.items())])


security = Agent("security", input=Code, instructions="Review the security.", after_response=keep, on_error=excuse)
speed = Agent("speed", input=Code, instructions="Review the speed.", after_response=keep, on_error=excuse)
summary = Agent("summary", input=Code, instructions="Sum up the reviews.", before_prompt=add_sections)

review = Workflow("review", start(Code).parallel(security, speed).join().to(summary).finish(str), state=Payload)

script = ScriptedModel(
    {
        security: "runs any input",
        speed: Reply(status=400),
        summary: lambda request: request.prompt[request.prompt.index("##") :],
    }
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    result = App(**app_options).execute_sync(review, Code(text="eval(input())"))
    print(result.output)
    print(*(f"{entry.name}: {entry.notes}" for entry in result.trace if entry.notes))
