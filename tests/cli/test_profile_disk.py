import os
import shutil

import pytest

from fleetprof_cli.commands import agent
from fleetprof_cli.options.profile_disk import default_bytes, profile_disk_bytes

MI, GI = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("cores", "disk", "expected"),
    [(2, 100 * GI, 128 * MI), (64, 100 * GI, 1536 * MI), (192, 20 * GI, GI), (64, GI, 64 * MI)],
)
def test_the_default_follows_the_cores_within_a_share_of_the_disk(cores, disk, expected):
    assert default_bytes(cores, disk) == expected


def test_the_agent_sizes_it_by_its_node_before_its_folder_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 10**6)
    [default] = [each.default for each in agent.command.params if each.name == "max_profile_disk"]
    expected = max(shutil.disk_usage(tmp_path).total // 20, 64 * MI)
    assert profile_disk_bytes(default, tmp_path / "not" / "yet") == pytest.approx(expected)
    assert profile_disk_bytes("2Gi", tmp_path) == 2 * GI
