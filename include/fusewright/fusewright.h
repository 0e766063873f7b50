// Every operation of the library. torch.h adapts them to at::Tensor.
#pragma once

#include "fusewright/activation.h"
#include "fusewright/attention.h"
#include "fusewright/conv.h"
#include "fusewright/conv_transpose.h"
#include "fusewright/core.h"
#include "fusewright/gemm.h"
#include "fusewright/group_norm.h"
#include "fusewright/rnn.h"
