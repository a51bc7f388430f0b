# Gaudi if its software finds a card, or else the accelerator that torch finds, or else the CPU.
_target_: lmexp.hardware.Auto
devices: null # the processes on each node, each with one device. `null` takes every accelerator, or on a CPU the fewest processes that the layout needs
device_ids: null # which devices to use, counting within `CUDA_VISIBLE_DEVICES` or `HABANA_VISIBLE_MODULES`
backend: null # the `torch.distributed` backend of the collectives. `null` takes the hardware's own
nodes: 1 # the number of machines
node_rank: 0 # this machine's number, counting from 0
master_addr: null # the address of node 0
master_port: 29500 # the port on node 0 at which the nodes meet
launcher: torchrun # what starts the processes: `torchrun` or `deepspeed`
timeout_minutes: 60 # the longest that a rank waits for the others
threads: null # the CPU threads of each process. `null` shares out the cores, unless `OMP_NUM_THREADS` is set
peak_flops: null # one device's peak FLOPs a second, for `perf/mfu`. `null` looks the device up, or measures a CPU
memory_gb: null # one device's memory in GB of 1e9 bytes, for `plan` and for choosing the micro-batch. `null` takes all of a GPU's, or a rank's share of the host's
