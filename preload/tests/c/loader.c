// loader HOW FILE...: a program that is not linked to libibverbs. It opens each file, and uses the last.
#include "loopback.h"
#include <dlfcn.h>

int main(int count, char **arguments) {
    const char *how = arguments[1];
    int flags = RTLD_NOW | (strstr(how, "global") ? RTLD_GLOBAL : 0) | (strstr(how, "deep") ? RTLD_DEEPBIND : 0);
    // The second round finds the libraries unloaded, and perhaps at other addresses.
    for (int round = 0; round < (strstr(how, "twice") ? 2 : 1); round++) {
        void *handles[count], *last = NULL;
        for (int i = 2; i < count; i++)
            CHECK((last = handles[i] = dlopen(arguments[i], flags)) || !fputs(dlerror(), stderr));
        if (strstr(how, "plugin")) {
            ((void (*)(void))dlsym(last, "run"))();
        } else {
            struct verbs verbs;
#define FIND(name) CHECK(verbs.name = strstr(how, "dlvsym") ? dlvsym(last, #name, "IBVERBS_1.1") : dlsym(last, #name));
            EACH_VERB(FIND)
            CHECK(!dlsym(last, "ibv_no_such_verb") && dlerror() && !dlerror());
            exchange(&verbs, NULL);
        }
        for (int i = 2; i < count; i++)
            CHECK(!dlclose(handles[i]));
    }
}
