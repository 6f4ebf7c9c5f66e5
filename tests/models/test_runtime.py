from torch import nn

from ponderweaver.models.runtime import Runtime, weight_bytes


class Card(Runtime):
    def free_bytes(self):
        return 1000 - weight_bytes(self.resident)


def test_earlier_models_leave_only_when_room_is_short():
    card, (text, vae, transformer) = Card(), (nn.Linear(n, 1, bias=False) for n in (50, 10, 100))
    for module in (text, vae):
        card.load([module], 100)
    assert card.resident == [text, vae] and card.room([transformer]) == 600
    card.load([transformer], 500)
    assert card.resident == [vae, transformer]
    card.load_alone(transformer)
    assert card.resident == [transformer]
