"""Plans without running."""

from poolcli.formats.registry import locate
from poolcli.options import parse_options
from poolcli.plan.plan import Destination
from poolcli.plan.planner import make_plan
from poolcli.run.inputs import OpenInput
from poolcli.run.run import make_budget


def parsed(method="max", **options):
    return parse_options("pool", method, options, "files")


def planned(source, output, method, **keywords):
    options = parsed(method, **keywords)
    with OpenInput(locate(str(source), options.pick), follow_links=False) as opened:
        return make_plan(
            options, [opened.input], Destination.parse(str(output), options), make_budget(options)
        )
