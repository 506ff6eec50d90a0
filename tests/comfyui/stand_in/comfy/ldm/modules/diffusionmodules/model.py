import sys


def normal_attention(q, k, v):
    attention = sys.modules["comfy.ldm.modules.attention"]
    attention.ran.append("normal")
    return attention.by_formula(*(x.flatten(2).mT for x in (q, k, v))).mT.reshape(q.shape)


def vae_attention():
    return normal_attention
