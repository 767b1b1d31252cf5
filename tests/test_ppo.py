"""PPO's parts, against values worked out on paper."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx

import errl_ppo_atari as errl


@pytest.mark.parametrize(
    "rows, over, cut, wanted",
    [([0, 1], False, False, [1.5 + 0.25 * 4, 4]), ([0], True, False, [0, 0]), ([0], True, True, [5, 0])],
    ids=["goes on", "ended", "cut"],
)
def test_a_cut_game_is_bootstrapped_from_its_own_last_state(rows, over, cut, wanted):
    stretch = errl.Stretch(0, rows, SimpleNamespace(cut=cut), over)
    rollout = SimpleNamespace(values=np.array([1.0, 3]), stretches=[stretch])
    assert errl.advantages(errl.Args(gamma=0.5, gae_lambda=0.5), rollout, [1, 2], [10]).tolist() == approx(wanted)


def test_the_loss_worked(toy):
    run = errl.Run(toy(num_envs=2, update_epochs=1, num_minibatches=1, gamma=0, input_coef=0.5, max_grad_norm=1000))
    rollout = errl.play(run.envs, run.agent, 1)
    rollout.actions, rollout.logprobs = np.array([0, 1]), np.log([0.4, 0.4])  # ratios of 1.5 and 0.5
    rollout.values = np.zeros(2, np.float32)
    for network, bias in (run.agent.actor, np.log([0.6, 0.2, 0.2])), (run.agent.value, [1.0]):
        network[-1].weight.data.zero_()
        network[-1].bias.data.copy_(torch.tensor(bias))
    first = run.agent.actor[0].weight.detach().clone()
    logged = errl.ppo_update(run, rollout, torch.tensor([3.0, 1]))  # advantages of 1 and -1, once standardised
    assert logged.pop("charts/learning_rate") == 1e-3
    assert [x.item() for x in logged.values()] == approx([-(1.2 - 0.8) / 2, 1, 0.9503, -np.log(0.75) / 2], abs=1e-4)
    assert torch.allclose(run.agent.actor[0].weight.grad, 0.5 * first / first.norm(dim=0))  # the group lasso alone


def test_running_moments_match_those_of_all_the_data():
    data = torch.randn(5, 40, 3, generator=torch.manual_seed(0)) + torch.arange(5.0)[:, None, None]
    normalise = errl.Normalise(3)
    for batch in data:
        normalise.update(batch)
    assert torch.allclose(normalise.mean, data.flatten(0, 1).mean(0), atol=1e-5)
    assert torch.allclose(normalise.var, data.flatten(0, 1).var(0, correction=0), atol=1e-5)


def test_from_ram_the_agent_sees_the_newest_bytes_and_their_wrapped_changes():
    frames = np.zeros((1, 3, 128), np.uint8)
    frames[0, :, 7] = 250, 2, 1
    assert errl.Agent(errl.Args(stacked_frames=3), 2).inputs(frames)[0, 7::128].tolist() == [1, 8, -1]
