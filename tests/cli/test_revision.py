from quoral import Agent, Workflow, start
from quoral.cli.hosting import HostedApp
from quoral.cli.run.revision import revision_of
from quoral.testing import ScriptedModel


async def test_the_revision_of_a_written_row_tells_other_settings_from_its_own():
    def flow(temperature):
        agent = Agent("label", input=str, settings={"temperature": temperature})
        return Workflow("w", start(str).to(agent).finish(str))

    async with HostedApp(store="memory", model=ScriptedModel(default="old")) as app:
        result = await app.execute(flow(0), "a")
        same, other = app.versions(flow(0).plan), app.versions(flow(1).plan)
    assert revision_of(same) == revision_of(same, result) == revision_of(other, result) != revision_of(other)
