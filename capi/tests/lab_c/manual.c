// Runs the manual's C samples, which samples.h has. They are static, so one that is not called here
// does not compile. Usage: manual greet ADDRESS | fetch ADDRESS | serve ADDRESS
#include "samples.h"

#include <string.h>

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    anyrdma_result result;
    if (!strcmp(argv[1], "greet")) {
        result = greet(argv[2]);
    } else if (!strcmp(argv[1], "fetch")) {
        anyrdma_client client;
        if (anyrdma_client_connect(NULL, argv[2], NULL, NULL, 120000, &client))
            return 1;
        static uint8_t table[1 << 20];
        result = fetch(client, table, sizeof table);
        for (size_t i = 0; i < sizeof table; i++)
            if (table[i] >= 'a' && table[i] <= 'z' && i % 256 >= 10)
                putchar(table[i]);
        anyrdma_client_free(client);
    } else {
        anyrdma_worker worker;
        anyrdma_listener listener;
        const char *address;
        if (anyrdma_worker_new(NULL, &worker) || anyrdma_listen(worker, argv[2], NULL, &listener, &address))
            return 1;
        printf("listening on %s\n", address);
        while (!(result = serve(worker)))
            continue;
    }
    if (result)
        fprintf(stderr, "%s\n", anyrdma_last_error()->message);
    return result != ANYRDMA_OK;
}
