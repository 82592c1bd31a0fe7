"""The tensors that a rank lends to a catch-up, where its own are not laid out as the job's."""

import pytest
import repliq
import torch
from repliq._state_transfer import _match
from repliq._tensor_multicast import Payload, forms_of


@pytest.fixture
def context():
    with repliq.Context(alone=True, devices="host") as context:
        yield context


def transfer(context, job, own, left_out=()):
    """Copies as a multicast would. Returns the target's payload."""
    forms = forms_of(job)
    source, target = (Payload(context, forms, each, left_out) for each in (job, own))
    sent, received = source.lend(), target.lend()
    assert list(sent) == list(received)
    for name in sent:
        torch.from_dlpack(received[name]).copy_(torch.from_dlpack(sent[name]))
    target.write_back()
    return target


def views_of(flat):
    return {"flat": flat, "head": flat[:4].view(2, 2), "spread": flat[5:6].expand(3)}


def test_own_tensors_get_the_values_whichever_side_has_views_or_ties(context):
    job = views_of(torch.rand(6)) | {"none": torch.zeros(0), "conj": torch.rand(2).cfloat().conj()}
    job["tied"] = job["flat"]
    apart = {name: torch.zeros_like(tensor) for name, tensor in job.items()}
    transfer(context, job, apart)
    torch.testing.assert_close(apart, job, rtol=0, atol=0)
    views = views_of(torch.zeros(6))
    transfer(context, apart, views)
    torch.testing.assert_close(views["flat"], job["flat"], rtol=0, atol=0)


def test_new_tensors_keep_the_jobs_ties_and_order_of_axes(context):
    shared = torch.rand(3, 4).t()
    payload = transfer(context, {"a": shared, "b": shared}, {"a": torch.zeros(2)})
    assert payload["a"] is payload["b"] and payload["a"].stride() == shared.stride()
    assert torch.equal(payload["b"], shared)


def test_a_tensor_travels_if_only_one_of_its_names_is_left_out(context):
    shared, own = torch.rand(3), {"a": torch.zeros(3), "b": torch.zeros(3)}
    transfer(context, {"a": shared, "b": shared}, own, left_out={"a"})
    assert torch.equal(own["b"], shared)


def test_a_tie_between_tensors_that_differ_in_the_job_is_refused(context):
    shared = torch.zeros(3)
    with pytest.raises(repliq.MismatchError, match="a shares memory with another tensor here"):
        transfer(context, {"a": torch.rand(3), "b": torch.rand(3)}, {"a": shared, "b": shared})


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({}, "w is missing here"),
        ({"w": torch.zeros(2, 3), "v": torch.zeros(1)}, "v is .* here, and missing there"),
        ({"w": torch.zeros(2, 3).half()}, "w is torch.float16"),
        ({"w": torch.nn.Parameter(torch.zeros(3, 2).t())}, r"with strides \[1, 2\] here"),
    ],
)
def test_a_model_that_could_not_train_with_the_jobs_is_refused(own, cause):
    with pytest.raises(repliq.ArgumentError, match=cause):
        _match(own, forms_of({"w": torch.zeros(2, 3)}))
