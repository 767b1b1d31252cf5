import json
from pathlib import Path

from benchmark import curves


def test_a_curve_is_the_mean_of_the_last_100_games_and_redraws_without_the_run():
    args = dict(env_id="Pong-v5", obs="ram", hide_score=False, seed=7, reward="dense")
    Path("config.json").write_text(json.dumps({"algorithm": "ppo", "args": args}))
    games = [f"{1000 * i},{i},{i},{2 * i},0\n" for i in range(1, 121)]
    Path("episodes.csv").write_text("step,seconds,score,length,cut\n" + "".join(games))
    curves.main(Path("out.csv"), [Path(".")])
    Path("out.png").unlink()
    curves.main(Path("out.csv"))
    points = ["50000,50,25.5,51", "100000,100,50.5,101", "120000,120,70.5,141"]
    assert Path("out.csv").read_text().splitlines()[1:] == [
        f'"ppo dense, Pong-v5 from ram, seed 7",{p}' for p in points
    ]
    assert Path("out.png").exists()
