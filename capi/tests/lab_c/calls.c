// Runs one group of tests of the library's calls. Usage: calls GROUP ADDRESS
#include <poll.h>
#include <pthread.h>

#include "support.h"

#include "handshakes.h"
#include "misuse.h"
#include "operations.h"

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } groups[] = {{"handshakes", handshakes}, {"operations", operations}, {"dma-buf", dma_buf}, {"misuse", misuse}};
    CHECK(argc == 3);
    home = argv[2];
    for (size_t i = 0; i < sizeof groups / sizeof *groups; i++)
        if (!strcmp(groups[i].name, argv[1])) {
            groups[i].run();
            printf("passed on %s\n", anyrdma_version());
        }
}
