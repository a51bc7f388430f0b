_target_: lmexp.hardware.Auto
devices: null # processes per node; null is every accelerator, or on a CPU the fewest that the layout needs
device_ids: null
backend: null # null is the hardware's own
nodes: 1
node_rank: 0
master_addr: null # of node 0
master_port: 29500
launcher: torchrun # or deepspeed
timeout_minutes: 60 # the longest that a rank waits for the others
threads: null # per process; null shares out the cores, unless OMP_NUM_THREADS is set
peak_flops: null # per device, for perf/mfu; null looks it up, or on a CPU measures it
memory_gb: null # per device, for choosing the micro-batch; null asks the accelerator
