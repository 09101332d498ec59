"""Tensors on the CPU are values, as arrays are."""

import torch
from harness import is_mapped


def test_tensors_arrive_uncopied_and_a_write_is_seen_by_nobody_else(executor):
    def change(tensors, model):
        assert all(is_mapped(tensor.data_ptr()) for tensor in [*tensors, model.weight])
        seen = [tensor.flatten()[0].item() for tensor in tensors]
        for tensor in tensors:
            tensor.add_(1)
        model(torch.ones(1024)).sum().backward()
        return seen, tensors, model.weight.grad

    whole = torch.zeros(1024, 1024)
    tensors = [whole, whole.T[1:], whole.bfloat16()]
    for argument in [tensors, *[executor.put(tensors)] * 2]:
        seen, changed, gradient = executor.submit(change, argument, torch.nn.Linear(1024, 1024)).result()
        assert seen == [0, 0, 0] and is_mapped(gradient.data_ptr()) and gradient.eq(1).all()
        assert all(torch.equal(after, before + 1) for before, after in zip(tensors, changed, strict=True))
