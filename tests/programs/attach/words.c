/* Formats, sorts and counts words: branches, recursion, callbacks and calls into libc. */
#include "rounds.h"

enum { WORDS = 1000 };

struct node {
    const char *word;
    int count;
    struct node *left, *right;
};

OPAQUE static struct node *insert(struct node *tree, const char *word) {
    if (!tree) {
        tree = calloc(1, sizeof *tree);
        CHECK(tree);
        tree->word = word;
    }
    int order = strcmp(word, tree->word);
    if (order < 0)
        tree->left = insert(tree->left, word);
    else if (order > 0)
        tree->right = insert(tree->right, word);
    else
        tree->count++;
    return tree;
}

OPAQUE static uint64_t consume(struct node *tree, uint64_t hash) {
    if (!tree)
        return hash;
    hash = consume(tree->right, mix(consume(tree->left, hash), tree->count + strlen(tree->word)));
    free(tree);
    return hash;
}

static int by_text(const void *a, const void *b) {
    return strcmp(a, b);
}

static uint64_t count_words(uint64_t seed) {
    char words[WORDS][16];
    struct node *tree = NULL;
    MET();
    for (int i = 0; i < WORDS; i++) {
        seed = mix(seed, i);
        snprintf(words[i], sizeof words[i], seed & 1 ? "%x" : "w%u", (unsigned)(seed >> 8) % 700);
        tree = insert(tree, words[i]);
    }
    uint64_t hash = consume(tree, 0);
    qsort(words, WORDS, sizeof words[0], by_text);
    for (int i = 0; i < WORDS; i++)
        hash = mix(hash, words[i][1]);
    return hash;
}

int main(void) {
    return run_rounds(count_words, NULL);
}
