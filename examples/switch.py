"""An agent answers with one of two types, a switch takes the matching path, and a child workflow does one of them."""

from pydantic import BaseModel

from quoral import Agent, App, Workflow, action, case_of, start
from quoral.testing import ScriptedModel


class Claim(BaseModel):
    text: str


class Unclear(BaseModel):
    question: str


class Checked(BaseModel):
    is_true: bool


extract = Agent("extract", input=str, output=Claim | Unclear, instructions="State the claim, or ask what was meant.")
verify = Agent("verify", input=Claim, output=Checked, instructions="Say whether the claim is true.")


@action
def tell(claim: Claim, checked: Checked) -> str:
    return f"{claim.text}: {checked.is_true}"


fact_check = Workflow("fact-check", start(Claim).parallel(verify.times(3)).join_vote().finish(Checked))

desk = Workflow(
    "desk",
    start(str)
    .to(extract)
    .switch(
        case_of(Claim).to(fact_check).to(tell).finish(str, name="answered"),
        case_of(Unclear).finish(Unclear, name="asked back"),
    ),
)

script = ScriptedModel(
    {extract: [Claim(text="Ice floats"), Unclear(question="Which thing?")], verify: Checked(is_true=True)}
)
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    for message in ("I heard that ice floats.", "Is that thing true?"):
        result = App(**app_options).execute_sync(desk, message)
        print(f"{result.finish}: {result.output}")
