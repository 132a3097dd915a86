import gc

import torch

from minigrad.aten import composite


def test_a_reference_index_is_marked_for_the_lifetime_of_its_storage():
    gc.collect()
    marked_ids, rows = set(composite._reference_storage_ids), torch.tensor([0, 1])
    composite.add_rows(torch.zeros(2), 0, rows, torch.ones(2))
    view = rows.detach()[1:]
    del rows
    gc.collect()
    assert composite.is_reference_index(view) and not composite.is_reference_index(view.clone())
    del view
    assert composite._reference_storage_ids == marked_ids
