# The sources that jaxemb._cuda and the tests' emulator share.
set(JAXEMB_CUDA_KERNELS step.cu pool.cu dots.cu edit.cu find.cu groups.cu sources.cu sums.cu update.cu)
set(JAXEMB_CUDA_HANDLERS handlers.cc ../handlers/decode.cc ../handlers/frame.cc)
list(TRANSFORM JAXEMB_CUDA_KERNELS PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
list(TRANSFORM JAXEMB_CUDA_HANDLERS PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
