// Every algorithm, written over whichever vector layer was included before this file.
//
// They all live in an unnamed namespace, so the linker can never swap one instruction set's copy of a
// function for another's.
#pragma once

#include "attention.h"
#include "embed.h"
#include "merge.h"
#include "mlp.h"
