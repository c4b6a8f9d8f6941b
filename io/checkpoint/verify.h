#pragma once

#include "io/checkpoint/checkpoint.h"
