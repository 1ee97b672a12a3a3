# Time is FLOPs at 600 TFLOP/s, beside 50 GB/s links, with no memory limit. It scores packing and scheduling alone.
name: ideal
flops_only: true
device_gib: null
host_gib: null
peak_tflops: 600.0
matmul_tflops: 600.0
network_gb_s: 50.0
host_gb_s: null
