"""A small user project: a rig with CSV tables, and an agent that imports a sibling module and reads a data file."""

AGENT_SOURCE = """
import hwctl
from hwctl.domains.edge import Plan

class Custom(hwctl.Agent):
    class Options(hwctl.Options, frozen=True):
        share_file: str = "share.txt"

    def act(self, observation):
        from sibling import scale_share
        share = float((self.base_directory / self.options.share_file).read_text())
        return Plan({"a": {"b": scale_share(share)}})
"""
RIG_SOURCE = """
domain = "edge"
system = {nodes = "nodes.csv", links = "links.csv"}
agent.name = "custom.py:Custom"
"""


def write_project(directory):
    """Create `directory` with a rig, its CSV tables and a custom agent's files. Return the path of the rig."""
    directory.mkdir()
    content_by_file_name = {
        "rig.toml": RIG_SOURCE,
        "nodes.csv": "id,service_rate,arrival_rate\na,10,9\nb,10,2\n",
        "links.csv": "a,b,delay_s\na,b,0.05\n",
        "custom.py": AGENT_SOURCE,
        "sibling.py": "def scale_share(share): return share / 2",
        "share.txt": "0.6",
    }
    for file_name, content in content_by_file_name.items():
        (directory / file_name).write_text(content)
    return directory / "rig.toml"
