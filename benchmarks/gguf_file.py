"""Writes SmolLM2 and its tokenizer as a GGUF file, which is what llama.cpp reads."""

import json

import gguf
import torch

_FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
}


def write(model, tokenizer, dtype, file):
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_file_type(_FILE_TYPES[dtype])
    _add_config(writer, model.config)
    _add_tokenizer(writer, tokenizer)
    _add_weights(writer, model, dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_config(writer, config):
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    special, kinds = tokenizer.get_added_vocab(), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # This one splits numbers into single digits.
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _add_weights(writer, model, dtype):
    """The output layer is tied to the embeddings, so it is written once, as llama.cpp expects."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_halves(weight, model.config.head_dim)
        weight = weight.to(dtype if weight.dim() == 2 else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())


def _interleave_halves(weight, head_size):
    """transformers rotates a head's two halves against each other, and llama.cpp adjacent rows."""
    first, second = weight.unflatten(0, (-1, head_size)).chunk(2, dim=1)
    return torch.stack([first, second], dim=2).flatten(0, 2)
