"""Training on more ranks than the tests share, so no test in this file may borrow those."""

import pytest

from samesum import LoRA
from tests.training.test_expert_parallel import SP, assert_like_one_rank


@pytest.mark.large
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [({}, {"tp": 2, "dp": 8}), ({"lora": LoRA(r=4, target_modules="all-linear")}, {"tp": 8, "dp": 2, **SP})],
    ids=["whole", "lora"],
)
def test_sixteen_ranks_of_which_some_have_no_expert_give_the_weights_of_one(recipe, layout, small_on_own_ranks):
    assert_like_one_rank(small_on_own_ranks("experts") | recipe, [layout])
