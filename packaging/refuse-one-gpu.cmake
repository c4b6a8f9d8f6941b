message(FATAL_ERROR "This build has kernels for one GPU architecture, and a package needs all. "
                    "First run: scripts/build -DCINCH_ALL_GPUS=ON")
