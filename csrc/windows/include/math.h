#ifndef FAR_WINDOWS_MATH_H
#define FAR_WINDOWS_MATH_H

#include "far_import.h"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define isfinite __builtin_isfinite
#define isinf __builtin_isinf
#define isnan __builtin_isnan
#define fabsf __builtin_fabsf /* The DLL has none. */

FAR_IMPORT float exp2f(float x);
FAR_IMPORT float expf(float x);
FAR_IMPORT float fmaf(float x, float y, float z);
FAR_IMPORT float fmaxf(float x, float y);
FAR_IMPORT float fminf(float x, float y);
FAR_IMPORT float log2f(float x);
FAR_IMPORT float logf(float x);
FAR_IMPORT double pow(double x, double y);
FAR_IMPORT float sqrtf(float x);
FAR_IMPORT float tanhf(float x);

#endif
