"""Small decoders, one for each way in which exporters spell a cache, and a plain loop over them."""

from functools import cache

import numpy as np
from onnx import helper

from tests.engine.samples import normal, proto

VOCABULARY, HEADS, SHARED, SIZE = 50, 4, 2, 16
SPELLINGS = ("concat", "attention", "grouped")

_CONCAT = """
    q1_N = Reshape(q_N, heads)  q2_N = Transpose <perm = [0,2,1,3]> (q1_N)
    k1_N = Reshape(k_N, heads)  k2_N = Transpose <perm = [0,2,1,3]> (k1_N)
    v1_N = Reshape(v_N, heads)  v2_N = Transpose <perm = [0,2,1,3]> (v1_N)
    present_k_N = Concat <axis = 2> (past_k_N, k2_N)
    present_v_N = Concat <axis = -2> (past_v_N, v2_N)
    k3_N = Unsqueeze(present_k_N, two)  k4_N = Expand(k3_N, twice)  k5_N = Reshape(k4_N, all)
    v3_N = Unsqueeze(present_v_N, two)  v4_N = Expand(v3_N, twice)  v5_N = Reshape(v4_N, all)
    k6_N = Transpose <perm = [0,1,3,2]> (k5_N)  s_N = MatMul(q2_N, k6_N)  p_N = Softmax(s_N)
    a1_N = MatMul(p_N, v5_N)  a2_N = Transpose <perm = [0,2,1,3]> (a1_N)
    a_N = Reshape(a2_N, joined)"""
_ATTENTION = """a_N, present_k_N, present_v_N = Attention
    <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (q_N, k_N, v_N, "", past_k_N, past_v_N)"""
_GROUPED = """a_N, present_k_N, present_v_N = com.microsoft.GroupQueryAttention
    <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
    (q_N, k_N, v_N, past_k_N, past_v_N, ends, total, cos, sin)"""


@cache
def decoder(spelling, layers=2):
    """Its file's bytes. It takes `ids` and `mask`, and carries past_* from present_*."""
    width = HEADS * SIZE
    weights = {"table": normal(VOCABULARY, width), "head": normal(width, VOCABULARY)}
    weights |= {"bias": normal(VOCABULARY), "one": np.int64([1]), "two": np.int64([2])}
    weights |= {"heads": np.int64([0, 0, -1, SIZE]), "joined": np.int64([0, 0, width])}
    weights |= {"twice": np.int64([1, 1, 2, 1, 1]), "all": np.int64([0, HEADS, -1, SIZE])}
    weights |= {"cos": np.cos(normal(2048, SIZE // 2)), "sin": np.sin(normal(2048, SIZE // 2))}
    body = """x0 = Gather(table, ids)
        sums = ReduceSum <keepdims = 0> (mask, one)  last = Sub(sums, one)
        ends = Cast <to = 6> (last)
        size = Shape <start = 1> (mask)  total = Cast <to = 6> (size)"""
    attend = {"concat": _CONCAT, "attention": _ATTENTION, "grouped": _GROUPED}[spelling]
    for n in range(layers):
        for seed, (name, heads) in enumerate({"q": HEADS, "k": SHARED, "v": SHARED}.items()):
            weights[f"w{name}{n}"] = normal(width, heads * SIZE, seed=3 * n + seed) / 12
            body += f" {name}_{n} = MatMul(x{n}, w{name}{n})"
        body += f" {attend.replace('_N', f'_{n}')}  x{n + 1} = Add(x{n}, a_{n})"
    body += f" product = MatMul(x{layers}, head)  logits = Add(product, bias)"

    def ports(prefix, length):
        kind = f"float[batch,{SHARED},{length},{SIZE}]"
        return ", ".join(f"{kind} {prefix}_{part}_{n}" for n in range(layers) for part in "kv")

    inputs = f"int64[batch,tokens] ids, int64[batch,length] mask, {ports('past', 'before')}"
    outputs = f"float[batch,tokens,{VOCABULARY}] logits, {ports('present', 'length')}"
    model = proto(f"decoder ({inputs}) => ({outputs}) {{ {body} }}", weights, opset=23)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model.SerializeToString()


def tokens(batch, count, before):
    """The feed for `count` more tokens after `before`."""
    ids = np.random.default_rng([batch, count, before]).integers(0, VOCABULARY, (batch, count))
    return {"ids": ids, "mask": np.ones((batch, before + count), np.int64)}


class Loop:
    """Feeds a model's outputs back by hand, which is what a stream must equal."""

    def __init__(self, model, batch=1):
        self.model = model
        empty = np.zeros((batch, SHARED, 0, SIZE), np.float32)
        self.state = {port.name: empty for port in model.inputs if port.name.startswith("past")}

    def __call__(self, feed):
        results = self.model(feed | self.state)
        self.state = {name: results[name.replace("past", "present")] for name in self.state}
        return results["logits"]
