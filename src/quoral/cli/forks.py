"""What `quoral runs fork` does with the workflow's code."""

from quoral.app.app import open_host
from quoral.app.forking import prepare_fork, store_fork
from quoral.app.inputs import check_id
from quoral.app.opening import RunRequest
from quoral.cli.hosting import CommandJob
from quoral.cli.output import print_json, say
from quoral.cli.run.one import run_one
from quoral.dispatch.dispatcher import plans_below

_MOST_ACTIONS = 20


async def run_fork(job: CommandJob, new_id: str, from_step: str, *, dry_run: bool, as_json: bool) -> int:
    """Fork `job.reuse`, and go on as `quoral run --id` does. Gives the exit code."""
    check_id(job.reuse)
    check_id(new_id)
    plan = job.workflow.plan
    request = RunRequest(plan, plans_below(plan), None, new_id, False, job.budget, (), False, reuse=job.reuse)
    async with job.app() as app:
        host = open_host(app)
        assert host is not None
        if dry_run:
            origin = (await prepare_fork(host, request, from_step)).origin
        else:
            origin = await store_fork(host, request, from_step)
    actions = origin.repeated_actions
    more = f" and {len(actions) - _MOST_ACTIONS:,} more" * (len(actions) > _MOST_ACTIONS)
    say(f"would fork {job.reuse} from {from_step}" if dry_run else f"forked {job.reuse} from {from_step} as {new_id}")
    say(f"actions that run again: {', '.join(actions[:_MOST_ACTIONS]) or 'none'}{more}")
    if not dry_run:
        return await run_one(job, new_id, None, as_json=as_json)
    if as_json:
        print_json(origin, file=job.results)
    return 0
