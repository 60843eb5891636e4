// Sends a text, prints its echo, and says goodbye where it can. Usage: echo ADDRESS TEXT
#include <anyrdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(anyrdma_result result) {
    if (result != ANYRDMA_OK) {
        fprintf(stderr, "%s\n", anyrdma_last_error()->message);
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc != 3)
        return fputs("usage: echo ADDRESS TEXT\n", stderr), 2;
    const int wait_ms = 10000;
    anyrdma_client client;
    anyrdma_event event = ANYRDMA_INIT(anyrdma_event);
    char reply[4096];
    check(anyrdma_client_connect(NULL, argv[1], NULL, NULL, wait_ms, &client));
    check(anyrdma_client_send(client, argv[2], strlen(argv[2]), wait_ms));
    check(anyrdma_client_receive(client, reply, sizeof reply, wait_ms, &event));
    printf("echoed: %.*s\n", (int)event.length, reply);

    const anyrdma_info *info;
    check(anyrdma_client_info(client, &info));
    const char *why_not = info->capabilities->unsupported[ANYRDMA_FEATURE_DISCONNECT_DATA];
    if (why_not)
        printf("no goodbye: %s\n", why_not);
    anyrdma_farewell farewell = ANYRDMA_INIT(anyrdma_farewell);
    farewell.data = "goodbye";
    farewell.data_length = strlen("goodbye");
    check(anyrdma_client_disconnect(client, why_not ? NULL : &farewell, wait_ms, &event));
    printf("confirmed: %s\n", event.flags & ANYRDMA_OUTCOME_CONFIRMED ? "true" : "false");
    check(anyrdma_client_free(client));
}
