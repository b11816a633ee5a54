"""GEM environments through `rock.make`, in a sandbox whose image has the real `gem` package."""

from collections import deque

import pytest
import rock

from images import GEM_IMAGE, import_gem_image

pytestmark = pytest.mark.local
MOVES = {"up": -1j, "down": 1j, "left": -1, "right": 1}


@pytest.fixture(scope="module", autouse=True)
def gem_gateway(gateway):
    import_gem_image(gateway)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCK_BASE_URL", gateway.url)
        yield


def solve(picture):
    """The shortest list of moves that pushes every box onto a goal."""
    rows = [line.split() for line in picture.splitlines() if line.startswith("#")]
    cells = {complex(x, y): mark for y, row in enumerate(rows) for x, mark in enumerate(row)}
    walls, goals, boxes, [player] = ({at for at in cells if cells[at] in marks} for marks in ["#", "O√", "X√", "P"])
    queue, seen = deque([(player, frozenset(boxes), [])]), set()
    while True:
        player, boxes, moves = queue.popleft()
        if boxes == goals:
            return moves
        for name, step in MOVES.items():
            moved = frozenset(box + step if box == player + step else box for box in boxes)
            state = (player + step, moved)
            if len(moved) == len(boxes) and walls.isdisjoint({player + step, *moved}) and state not in seen:
                seen.add(state)
                queue.append((*state, [*moves, name]))


def gem_sandboxes(gateway):
    return gateway.sql(
        """SELECT id, state, cost_nanos FROM sandboxes JOIN cost_intervals ON sandbox_id = id
           WHERE sandboxes.image = :'image' ORDER BY created_at""",
        image=GEM_IMAGE,
    )


def test_a_sokoban_episode_is_won_and_metered(gateway):
    env = rock.make("game:Sokoban-v0-easy")
    observation, info = env.reset(seed=42)
    assert "Sokoban" in observation
    assert env.reset(seed=42) == (observation, info)

    steps = [env.step(f"\\boxed{{{move}}}") for move in solve(info["suffix"])]

    assert [terminated for _, _, terminated, _, _ in steps] == [False] * (len(steps) - 1) + [True]
    assert steps[-1][1] == 1.0
    listed = gateway.api("POST", "/apis/v1/envs/gem/list", {"sandbox_id": gem_sandboxes(gateway)[-1]["id"]})
    assert "game:Sokoban-v0-easy" in listed["env_id"]

    env.close()
    sandbox = gem_sandboxes(gateway)[-1]
    assert sandbox["state"] == "stopped"
    assert sandbox["cost_nanos"] > 0


def test_an_unknown_environment_is_named_and_its_sandbox_stopped(gateway):
    with pytest.raises(Exception, match="game:NoSuchGame-v0"):
        rock.make("game:NoSuchGame-v0")
    assert gem_sandboxes(gateway)[-1]["state"] == "stopped"
