"""The published configs, shrunk until a CPU runs them at once."""

from gears_bench.random_backbone import published_config

SMALL = {
    "transformer": {
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "num_layers": 3,
        "vace_layers": [0, 2],
        "ffn_dim": 64,
        "text_dim": 24,
        "text_embed_dim": 24,
    },
    "vae": {
        "base_dim": 8,
        "decoder_base_dim": 8,
        "block_out_channels": [8, 8, 8, 8],
        "norm_num_groups": 2,
        "layers_per_block": 1,
    },
    "text_encoder": {"vocab_size": 1000, "d_model": 24, "d_kv": 4, "d_ff": 32, "num_layers": 1},
}


def small_config(spec, part):
    return {name: SMALL[part].get(name, value) for name, value in published_config(spec, part).items()}
