"""Changes to transformers, which mostly goes by fixed lists of devices."""

import contextlib
import copy
import functools
import inspect
import os
import sys
from typing import Any

import torch

from torchwick import _device
from torchwick._decoding.step import recorded_step
from torchwick._extension import native
from torchwick._patches.accelerate import default_gpu, is_the_only_gpu
from torchwick._patches.peft import save_recipe
from torchwick._patches.tools import around, patches

_ASSISTED_ARGUMENTS = ("inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer")


def _is_fast(model: Any) -> bool:
    return bool(vars(model).get("_torchwick_optimized")) and model.device.type == "webgpu"


@patches("transformers.generation.utils")
def _take_over_the_token_loop(utilities: Any) -> None:
    """generate() looks its loops up on the class. Its `custom_generate` hook loses the tokenizer and the streamer."""

    usual_sample = utilities.GenerationMixin._sample

    @around(utilities.GenerationMixin, "_sample")
    def sample(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_fast(model):
            return original(model, *args, **kwargs)
        from torchwick._hf import generation

        return generation.sample(original, None, model, *args, **kwargs)

    @around(utilities.GenerationMixin, "_assisted_decoding")
    def draft(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_fast(model):
            return original(model, *args, **kwargs)
        from torchwick._hf import drafts, generation

        own = {name: kwargs.pop(name, None) for name in _ASSISTED_ARGUMENTS}
        assistance = drafts.Assistance(own["assistant_model"], (own["tokenizer"], own["assistant_tokenizer"]))
        # Where transformers cannot draft, its plain loop gives the same text.
        rows = len(args[0] if args else kwargs["input_ids"])
        can_draft = rows == 1 and drafts.transformers_can_draft(model, kwargs["generation_config"])
        slow_loop = functools.partial(original, **own) if can_draft else usual_sample
        return generation.sample(slow_loop, assistance, model, *args, **kwargs)

    @around(utilities.GenerationMixin, "_beam_search")
    def warn_first(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_fast(model):
            from torchwick._hf import slow_loop

            slow_loop.warn(model, "it was asked for beam search")
        return original(model, *args, **kwargs)


@patches("transformers.generation.utils")
def _let_recurrent_models_draft(utilities: Any) -> None:
    """Older versions refuse, because their own loop cannot take such a state back."""

    @around(utilities.GenerationMixin, "_validate_generation_mode")
    def validate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_fast(model) and getattr(model, "_is_stateful", False):
            model = copy.copy(model)
            model._is_stateful = False
        return original(model, *args, **kwargs)


@patches("transformers.generation.utils")
def _mark_a_cache_that_was_passed_in(utilities: Any) -> None:
    """Our loop fills only such a cache. transformers marks it itself from 5.17."""

    @around(utilities.GenerationMixin, "_prepare_cache_for_generation")
    def mark(original: Any, model: Any, config: Any, arguments: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if _is_fast(model) and isinstance(cache := arguments.get("past_key_values"), utilities.Cache):
            cache._is_user_defined = True
        return original(model, config, arguments, *args, **kwargs)


@patches("transformers.generation.utils")
def _check_special_tokens_on_the_cpu(utilities: Any) -> None:
    """Each of its checks would wait for the device."""

    @around(utilities.GenerationMixin, "_prepare_special_tokens")
    def prepare(original: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if not str(device := kwargs.get("device")).startswith("webgpu"):
            original(model, config, *args, **kwargs)
            return
        original(model, config, *args, **kwargs | {"device": "cpu"})
        for name, tokens in vars(config).items():
            if name.endswith("_token_tensor") and tokens is not None:
                setattr(config, name, tokens.to(device))


@patches("transformers.integrations.moe")
def _run_experts_as_one_op(moe: Any) -> None:
    """The default implementations copy the chosen weights, or read the routing back."""
    from torchwick._hf import experts

    functions = moe.ALL_EXPERTS_FUNCTIONS
    for name in functions.keys() & experts.REPLACED:
        functions.register(name, experts.ours_or(functions[name], moe._default_apply_gate))


@patches("transformers.models.*.modeling_*")
def _run_linear_attention_as_kernels(modeling: Any) -> None:
    """Each hybrid model's file has its own copy of these functions, which transformers marks as replaceable."""
    if "causal_conv1d_fn" in vars(modeling):
        from torchwick._hf import linear_attention

        for name in linear_attention.STAND_INS.keys() & vars(modeling).keys():
            setattr(modeling, name, linear_attention.ours_or(getattr(modeling, name), name))


@patches("transformers.models.*.modeling_*")
def _choose_keys_by_a_steps_bounds(modeling: Any) -> None:
    if "select_topk_indices" in vars(modeling):
        from torchwick._hf.stepping import indexing

        for name in indexing.STAND_INS.keys() & vars(modeling).keys():
            setattr(modeling, name, indexing.ours_in_a_step(getattr(modeling, name), name))


@patches("transformers.models.*.modeling_*")
def _show_a_step_how_latents_are_expanded(modeling: Any) -> None:
    def expand(original: Any, layer: Any, kv_nope: torch.Tensor, k_rot: torch.Tensor) -> Any:
        key, value = original(layer, kv_nope, k_rot)
        if recorded_step() is not None:
            from torchwick._hf.stepping import attention

            attention.current_cache().note_expansion(
                layer, functools.partial(original, layer), (kv_nope, k_rot), key, value
            )
        return key, value

    for layer in list(vars(modeling).values()):
        own = vars(layer) if isinstance(layer, type) and layer.__module__ == modeling.__name__ else {}
        if "expand_kv" in own and list(inspect.signature(own["expand_kv"]).parameters)[1:] == ["kv_nope", "k_rot"]:
            around(layer, "expand_kv")(expand)


@patches("transformers.models.*.modeling_*")
def _run_layers_that_were_saved_without_hub_kernels(modeling: Any) -> None:
    """The `kernels` package has `__init__` make wrappers that `forward` then needs. An older pickle has none."""
    for layer in vars(modeling).values():
        if isinstance(layer, type) and str(getattr(vars(layer).get("__init__"), "__module__", "")).startswith(
            "kernels."
        ):
            functions = inspect.getclosurevars(vars(layer)["__init__"]).nonlocals.get("decorator_args", ())
            wrappers = {getattr(each, "__name__", None) or each.kernel_layer_name: type(each)() for each in functions}
            layer._kernel_funcs = wrappers  # type: ignore[attr-defined]


@patches("transformers.models.*.modeling_*")
def _make_tables_of_positions_on_the_cpu(modeling: Any) -> None:
    """RT-DETR and its relatives compute these constants in float64, on any device but Apple's."""
    if "build_2d_sinusoidal_position_embedding" in vars(modeling):

        @around(modeling, "build_2d_sinusoidal_position_embedding")
        def build(original: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
            if str(device).startswith("webgpu"):
                return original(*args, device=torch.device("cpu"), **kwargs).to(device)
            return original(*args, **kwargs, **({} if device is None else {"device": device}))


@patches("transformers.models.whisper.generation_whisper")
def _cut_transcripts_on_the_cpu(whisper: Any) -> None:
    """It reads single tokens, and computes their times in float64."""
    original = whisper.WhisperGenerationMixin._retrieve_segment

    def retrieve_segment(seek_sequence: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device = seek_sequence.device
        segments, offset = original(seek_sequence.cpu() if device.type == "webgpu" else seek_sequence, *args, **kwargs)
        return [each | {"tokens": each["tokens"].to(device)} for each in segments], offset

    whisper.WhisperGenerationMixin._retrieve_segment = staticmethod(retrieve_segment)


@patches("transformers.generation.utils")
def _say_that_a_model_sees_no_images(utilities: Any) -> None:
    """transformers would suspect a typing error."""

    @around(utilities.GenerationMixin, "_validate_model_kwargs")
    def validate(original: Any, model: Any, arguments: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        has_image = _is_fast(model) and arguments.get("pixel_values") is not None
        if has_image and model.config.get_text_config() is model.config and "image" not in model.input_modalities:
            raise ValueError(
                f"{type(model).__name__} was given an image, and has no vision tower; "
                "if its checkpoint has one, use torchwick.load(source, vision=True)"
            )
        return original(model, arguments, *args, **kwargs)


@patches("transformers.integrations.hub_kernels")
def _use_no_kernels_from_the_hub(hub_kernels: Any) -> None:
    """The hub has none for the device, and its library raises an error for a device that is not on its list."""

    @around(hub_kernels, "kernelize")
    def kernelize_others(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        places = [model.device, *(kwargs.get("device_map") or {}).values()]
        return None if any(str(place).startswith("webgpu") for place in places) else original(model, *args, **kwargs)


@patches("transformers.modeling_utils")
def _use_our_attention_while_recording(modeling: Any) -> None:
    """Changing the model's config would also change it for other threads, and hide which function it has chosen."""

    def look_up(original: Any, *args: Any, **kwargs: Any) -> Any:
        if recorded_step() is None:
            return original(*args, **kwargs)
        from torchwick._hf.stepping import attention

        return attention.attention_in_place_of(original(*args, **kwargs))

    for name in ("__getitem__", "get_interface"):
        around(modeling.AttentionInterface, name)(look_up)


@patches("transformers.utils.import_utils")
def _tell_that_a_call_is_traced(utilities: Any) -> None:
    """As while CUDA captures a graph, the model then does not look whether a mask hides anything."""

    @around(utilities, "is_cuda_stream_capturing")
    def or_tracing(original: Any) -> bool:
        short_calls = None if torch.compiler.is_compiling() else sys.modules.get("torchwick._hf.short_calls")
        return bool(original() or (short_calls is not None and short_calls.is_tracing()))


@patches("transformers.masking_utils")
def _build_no_mask_while_recording(masking: Any) -> None:
    @around(masking.AttentionMaskInterface, "__getitem__")
    def look_up(original: Any, registry: Any, name: str) -> Any:
        if recorded_step() is None:
            return original(registry, name)
        from torchwick._hf.stepping import attention

        return attention.mask_in_place_of(original(registry, name))


@patches("transformers.masking_utils")
def _build_no_sparse_mask_while_recording(masking: Any) -> None:
    def build(stand_in: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if recorded_step() is None:
            return original(*args, **kwargs)
        from torchwick._hf.stepping import attention

        return getattr(attention, stand_in)(*args, **kwargs)

    stand_ins = {"create_compression_mask": "token_counts", "build_attention_mask_from_topk": "mask_of_chosen"}
    for name in stand_ins.keys() & vars(masking).keys():
        around(masking, name)(functools.partial(build, stand_ins[name]))


@patches("transformers.masking_utils")
def _mark_packed_sequences_for_recurrent_layers(masking: Any) -> None:
    """Those layers never see the position ids, and would carry their state from one sequence into the next."""

    @around(masking, "create_recurrent_attention_mask")
    def mark_first(original: Any, *args: Any, **kwargs: Any) -> Any:
        if recorded_step() is not None:
            from torchwick._hf.stepping import attention

            return attention.current_cache().padding_of_chunk()
        if not torch.compiler.is_compiling() and native.is_initialized():
            from torchwick._hf import packing

            # The model's `forward` is two frames up. Its keywords reach a checkpoint's second run too.
            packing.mark(sys._getframe(2).f_locals.get("kwargs"), *args, **kwargs)
        return original(*args, **kwargs)


@patches("transformers.generation.utils")
def _keep_the_implementation_of_experts(utilities: Any) -> None:
    """Older versions switch it while they decode. Both run our kernels, and another thread may be recording."""
    if hasattr(utilities.GenerationMixin, "_optimize_model_for_decode"):

        @around(utilities.GenerationMixin, "_optimize_model_for_decode")
        def switch_for_others(original: Any, model: Any) -> Any:
            return contextlib.nullcontext() if _is_fast(model) else original(model)


@patches("transformers.modeling_utils")
def _look_for_no_padding_while_recording(modeling: Any) -> None:
    """A recorded step has no mask, because it has bounds, and no tokens to look at."""

    @around(modeling.PreTrainedModel, "warn_if_padding_and_no_attention_mask")
    def warn(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return None if recorded_step() else original(model, *args, **kwargs)


@patches("transformers.modeling_utils")
def _save_how_an_adapters_base_was_loaded(modeling: Any) -> None:
    @around(modeling.PreTrainedModel, "save_pretrained")
    def save(original: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, save_directory, *args, **kwargs)
        if getattr(model, "_hf_peft_config_loaded", False) and vars(model).get("_torchwick_optimized"):
            save_recipe(model, save_directory)
        return result


@patches("transformers.modeling_utils")
def _skip_the_allocators_warmup(modeling: Any) -> None:
    """from_pretrained allocates one tensor as large as the model, which no WebGPU buffer need hold."""

    @around(modeling, "caching_allocator_warmup")
    def warm_up_others(original: Any, model: Any, device_map: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        others = {name: device for name, device in device_map.items() if not str(device).startswith("webgpu")}
        return original(model, others, *args, **kwargs)


@patches("transformers.integrations.accelerate")
def _name_the_device_in_device_maps(integration: Any) -> None:
    """Later steps would take a GPU's number for CUDA's."""

    @around(integration, "_get_device_map")
    def get_device_map(original: Any, model: Any, device_map: Any, max_memory: Any, *args: Any, **kwargs: Any) -> Any:
        asked_for = any(str(name).startswith("webgpu") for name in max_memory or ())
        places = original(model, device_map, max_memory and dict(max_memory), *args, **kwargs)
        if not places or not any(isinstance(place, int) for place in places.values()):
            return places
        ours = asked_for or is_the_only_gpu()
        return {name: f"webgpu:{place}" if ours and isinstance(place, int) else place for name, place in places.items()}


@patches("transformers.pipelines.base")
def _run_a_pipeline_on_the_device(pipelines: Any) -> None:
    """Its default is "the first GPU", and it moves the model to the CPU when it knows of none."""

    @around(pipelines.Pipeline, "__init__")
    def initialize(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        model, asked = call.arguments["model"], call.arguments.get("device")
        if asked is None and not getattr(model, "hf_device_map", None):
            is_ours = str(getattr(model, "device", "")).startswith("webgpu")
            call.arguments["device"] = model.device if is_ours else default_gpu()
        elif type(asked) is int and asked >= 0 and is_the_only_gpu():
            call.arguments["device"] = torch.device("webgpu", asked)
        original(*call.args, **call.kwargs)


def _generator_file(trainer: Any, folder: str) -> str:
    return os.path.join(folder, f"rng_state_webgpu_{trainer.args.process_index}.pth")


@patches("transformers.modeling_layers")
def _let_compiled_layers_hold_their_checkpoints(layers: Any) -> None:
    """Newer versions checkpoint inside `forward`, and need no change."""
    if "__call__" not in vars(layers.GradientCheckpointingLayer):
        return

    @around(layers.GradientCheckpointingLayer, "__call__")
    def call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not layer.gradient_checkpointing or torch.compiler.is_compiling() or layer._compiled_call_impl is None:
            return original(layer, *args, **kwargs)
        from torchwick._training.layers import call_with_checkpoint

        return call_with_checkpoint(original, layer, *args, **kwargs)


@patches("transformers.trainer")
def _checkpoint_the_devices_generator(trainer: Any) -> None:
    """A resumed run would otherwise draw other dropout masks."""

    @around(trainer.Trainer, "_save_rng_state")
    def save(original: Any, self: Any, output_dir: str) -> None:
        original(self, output_dir)
        if self.args.device.type == "webgpu":
            torch.save(_device.get_rng_state(self.args.device), _generator_file(self, output_dir))

    @around(trainer.Trainer, "_load_rng_state")
    def load(original: Any, self: Any, checkpoint: str | None) -> None:
        original(self, checkpoint)
        if self.args.device.type == "webgpu" and checkpoint and os.path.isfile(_generator_file(self, checkpoint)):
            _device.set_rng_state(torch.load(_generator_file(self, checkpoint), weights_only=True), self.args.device)


_trainer_is_enabled = False


def enable_trainer() -> None:
    global _trainer_is_enabled
    _trainer_is_enabled = True


@patches("transformers.training_args")
def _train_on_the_device(training_args: Any) -> None:
    """Accelerate puts the model on torch's accelerator, and Trainer would put the batches on the CPU."""

    @around(vars(training_args.TrainingArguments)["_setup_devices"], "func")
    def choose_device(original: Any, arguments: Any) -> Any:
        device, state = original(arguments), arguments.distributed_state
        if not arguments.use_cpu and state is not None and (_trainer_is_enabled or state.device.type == "webgpu"):
            device = state.device = torch.device("webgpu", _device.current_device())
            arguments._n_gpu = 1
        return device

    has_bf16 = training_args.is_torch_bf16_gpu_available
    training_args.is_torch_bf16_gpu_available = lambda: _trainer_is_enabled or is_the_only_gpu() or has_bf16()
