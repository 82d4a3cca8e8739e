"""The workflows that the server's tests serve."""

from pydantic import BaseModel, ConfigDict, Field, computed_field
from pydantic.alias_generators import to_camel

from quoral import Agent, Question, Workflow, action, seconds, start


class Order(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    unit_price: int
    count: int = 1


class Invoice(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    net_total: int
    margin: int = Field(default=0, exclude=True)

    @computed_field
    def gross_total(self) -> int:
        return self.net_total * 2


@action
async def price(order: Order) -> Invoice:
    return Invoice(net_total=order.unit_price * order.count, margin=987654)


@action
async def explode(text: str) -> str:
    raise RuntimeError("out of stock")


@action
async def decide(is_approved: bool) -> str:
    return "sent" if is_approved else "kept"


voter = Agent("voter", input=str, output=str, instructions="Answer briefly.", history="read")
editor = Agent("editor", input=str, output=str, instructions="Polish it.")
talker = Agent("talker", input=str, output=str, instructions="Talk.", history=True)

vote = Workflow("vote", start(str).parallel(voter.times(3)).join_vote(agree=2).finish(str))
panel = Workflow("panel", start(str).parallel(voter.times(3)).join().finish(list[str]))
relay = Workflow("relay", start(str).to(voter).to(editor).finish(str))
talk = Workflow("talk", start(str).to(talker).finish(str))
bill = Workflow("bill", start(Order).to(price).finish(Invoice))
broken = Workflow("broken", start(str).to(explode).finish(str))
approve = Workflow(
    "approve", start(Order).to(price).to(Question("ok", input=Invoice, output=bool)).to(decide).finish(str)
)
cascade = Workflow("cascade", start(str).parallel(voter, editor).join_vote(agree=1, launch="as_needed").finish(str))
hedge = Workflow("hedge", start(str).parallel(voter.times(2)).join_vote(agree=1, hedge_after=seconds(60)).finish(str))
WORKFLOWS = [vote, panel, relay, talk, bill, broken, approve, cascade, hedge]
