"""A network whose mechanism is known, and episodes that it answers rightly.

Each query word looks up its own support pair, and so gets its colour or its argument order. The
decoder copies the colours in that order. Three further heads change no answer; one of them looks
at the operator's pair.
"""

from random import Random

import torch
from torch.nn.functional import one_hot

from mlc_lab import Example
from mlc_lab.core.episodes import Episode
from mlc_lab.models import Architecture, HookPoint, ModelConfig, Site, padded
from mlc_lab.models.layers import Attend, additive_mask, attention_sites
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.grammar.grammars import Grammar

KEEP, SWAP = -2, -1


def episodes(count):
    return [_episode(Random(index), f"{index:06}") for index in range(count)]


def _episode(rng, name):
    a, b, c, d, f, g, h = rng.sample(DEFAULT_VOCABULARY.words, 7)
    colours = rng.sample(DEFAULT_VOCABULARY.colours, 4)
    rules = [f"{word} -> {colour}" for word, colour in zip((a, b, c, d), colours, strict=True)]
    rules += [f"u1 {f} u2 -> {rng.choice(['[u1] [u2]', '[u2] [u1]'])}"]
    rules += [f"u1 {g} -> [u1] [u1]", f"u1 {h} -> [u1] [u1] [u1]", "u1 x1 -> [u1] [x1]"]
    grammar = Grammar.from_rules(rules)
    support, queries = (
        tuple(Example(words, grammar.interpret(words)) for words in inputs)
        for inputs in (
            [(a,), (b,), (c,), (d,), (a, f, b), (a, a)],
            [(c, f, a), (b, f, d), (d, a, c)],
        )
    )
    return Episode(support, queries, grammar, name)


def wired():
    network = LookUp(ModelConfig(), DEFAULT_VOCABULARY)
    network.sharpness.data.fill_(200)
    return network.eval()


class LookUp(Architecture):
    def __init__(self, config, vocabulary):
        super().__init__(config, vocabulary)
        self.sharpness = torch.nn.Parameter(0.01 * torch.randn(()))
        self.words, self.memory, self.meanings = HookPoint(), HookPoint(), HookPoint()
        self.look_up, self.copy, self.glance = Attend(), Attend(), Attend()

    def sites(self):
        query, pairs, answer = ("query",), ("pairs",), ("answer",)
        return {
            "words": Site(self.words, query),
            "memory": Site(self.memory, pairs),
            **attention_sites("look_up", self.look_up, query, pairs),
            "meanings": Site(self.meanings, query),
            **attention_sites("copy", self.copy, answer, query),
            **attention_sites("glance", self.glance, answer, pairs),
        }

    def make_batch(self, tasks):
        rows = [(task.support, query) for task in tasks for query in task.queries]
        keys, values = ([[f(s, p) for p in s] for s, _ in rows] for f in (self._key, self._value))
        pad = self.source.pad
        queries = padded([self.source.ids(query) for _, query in rows], pad)
        return queries, padded(keys, pad), padded(values, 0)

    def _key(self, support, pair):
        words = self.source.ids(pair.input)
        return self.source.end if len(words) == 2 else words[len(words) // 2]

    def _value(self, support, pair):
        if len(pair.input) < 3:
            return self.target.ids(pair.output)[0]
        keeps_order = (pair.input[:1], pair.output[:1]) in support
        return self.source.size + (KEEP if keeps_order else SWAP)

    def encode(self, batch):
        queries, keys, values = batch
        stored = additive_mask((keys != self.source.pad)[:, None, None])
        keys = one_hot(keys, self.source.size).float()[:, None]
        words = self.words(one_hot(queries, self.source.size).float())
        values = self.memory(one_hot(values, self.source.size).float())[:, None]
        heads = self.look_up(self._sharp_and_idle(words), *self._twice(keys, values), stored)
        return self.meanings(heads[:, 0]), queries != self.source.pad, words, keys, stored

    def next_token_logits(self, encoded, prefixes):
        meanings, present, words, keys, stored = encoded
        step, count = torch.arange(prefixes.shape[1]), present.shape[1]
        keep, swap = (meanings[:, 1:2, bit].round().long() for bit in (KEEP, SWAP))
        position = (step + keep * step + swap * (2 - 3 * step)).clamp(0, count - 1)
        places = torch.eye(count, self.source.size).expand(len(meanings), 1, -1, -1)
        copied = self.copy(
            self._sharp_and_idle(one_hot(position, self.source.size).float()),
            *self._twice(places, meanings[:, None]),
            additive_mask(present[:, None, None]),
        )
        operator = self.sharpness * words[:, None, 1:2].expand(-1, -1, len(step), -1)
        self.glance(operator, keys, keys, stored)
        logits = torch.zeros(*prefixes.shape, self.target.size)
        logits[..., : self.target.start] = copied[:, 0, :, : self.target.start]
        logits[..., self.target.end] = 2.0 * (step >= present.sum(1, keepdim=True) - keep - swap)
        return 10 * logits

    def _sharp_and_idle(self, cues):
        return torch.stack([self.sharpness * cues, 0 * cues], dim=1)

    def _twice(self, keys, values):
        return keys.expand(-1, 2, -1, -1), values.expand(-1, 2, -1, -1)
