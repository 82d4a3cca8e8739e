"""A quorum over items: check companies three at a time, and stop once five have passed."""

from pydantic import BaseModel

from quoral import Agent, App, Workflow, arbiter, start
from quoral.testing import ScriptedModel


class Check(BaseModel):
    company: str
    is_trading: bool


check = Agent("check", input=str, output=Check, instructions="Say whether this company is still trading.")


@arbiter
def is_trading(answer: Check) -> bool:
    return answer.is_trading


shortlist = Workflow(
    "shortlist",
    start(list[str])
    .for_each(check, max_items=100, max_concurrency=3)
    .accepted_by(is_trading)
    .join_quorum(min=5, launch="as_needed")
    .finish(list[Check]),
)

script = ScriptedModel({check: lambda request: Check(company=request.input, is_trading=request.input[-1] not in "25")})
app_options = {"model": script.unless_configured()}

if __name__ == "__main__":
    result = App(**app_options).execute_sync(shortlist, [f"Company {number}" for number in range(1, 51)])
    print(*sorted(one.company for one in result.output), sep="\n")
    print(f"{result.spend.calls} calls for 50 companies")
