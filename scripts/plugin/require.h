#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "failed on line %d: %s\n", __LINE__, #condition), exit(1)))
