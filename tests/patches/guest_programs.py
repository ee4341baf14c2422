"""CPU programs that never name the device. Run as a script, this prints what each of them gives."""

import json
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch import nn

from tests.support.helpers import tiny_model

ONES = torch.ones(2, 4)


def seen(*tensors):
    return [[str(tensor.device), round(tensor.float().sum().item(), 4)] for tensor in tensors]


def backward_in_a_forked_child():
    nn.Linear(4, 2)(ONES).sum().backward()
    if os.fork() == 0:
        try:
            nn.Linear(4, 2)(ONES).sum().backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.wait()[1])


def data_parallel():
    model = nn.DataParallel(nn.Linear(4, 2))
    return seen(model(ONES), model.module.weight)


def checkpointing():
    x = ONES.clone().requires_grad_()
    with torch.random.fork_rng():
        torch.utils.checkpoint.checkpoint(nn.Dropout(), x, use_reentrant=False).sum().backward()
    return seen(x.grad)


def pinning_loader():
    return [batch.is_pinned() for batch in torch.utils.data.DataLoader(range(4), 2, pin_memory=True)]


def distributed_checkpoint():
    checkpoints.save({"a": ONES}, checkpoint_id="saved")
    loaded = {"a": torch.zeros(2, 4)}
    checkpoints.load(loaded, checkpoint_id="saved")
    return seen(loaded["a"])


def process_group():
    dist.init_process_group(store=dist.FileStore("store", 1), rank=0, world_size=1)
    model, gathered = nn.parallel.DistributedDataParallel(nn.Linear(4, 2)), [None]
    model(ONES).sum().backward()
    dist.all_gather_object(gathered, "text")
    dist.barrier()
    result = [dist.get_backend_config(), gathered, seen(model.module.weight.grad)]
    dist.destroy_process_group()
    return result


def torchrun_workers():
    from torch.distributed.run import determine_local_world_size

    return determine_local_world_size("auto")


def profiler():
    with torch.profiler.profile() as profile:
        ONES.sum()
    return "webgpu" in profile.key_averages().table().lower()


def peft_adapter():
    import peft

    peft.get_peft_model(tiny_model("Llama"), peft.LoraConfig(init_lora_weights=False)).save_pretrained("adapter")
    model = peft.PeftModel.from_pretrained(tiny_model("Llama"), "adapter")
    return seen(model(torch.tensor([[1, 2]])).logits, *peft.load_peft_weights("adapter").values())


def accelerator():
    import accelerate

    return seen(accelerate.Accelerator().prepare(nn.Linear(4, 2))(ONES))


def automatic_device_map():
    import transformers

    tiny_model("Mixtral", num_local_experts=2).save_pretrained("model")
    model = transformers.AutoModelForCausalLM.from_pretrained("model", device_map="auto")
    return seen(model.generate(torch.tensor([[1, 2]]), max_new_tokens=2))


def trainer():
    import transformers

    model, examples = tiny_model("Llama"), [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2
    arguments = transformers.TrainingArguments("run", max_steps=1, report_to=[], disable_tqdm=True)
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    return seen(model.lm_head.weight)


PROGRAMS = [
    *(backward_in_a_forked_child, data_parallel, checkpointing, pinning_loader, distributed_checkpoint, process_group),
    *(torchrun_workers, profiler, peft_adapter, accelerator, automatic_device_map, trainer),
]

if __name__ == "__main__":
    results = {}
    for program in PROGRAMS:
        torch.manual_seed(0)
        results[program.__name__] = program()
    results["opened the device"] = hasattr(torch, "webgpu") and torch.webgpu.is_initialized()
    print(json.dumps(results))
