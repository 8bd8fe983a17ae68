import java.util.Scanner;

/** Builds and counts trees until standard input ends, which keeps the compiler and the collector busy. */
record Trees(Trees left, Trees right) {
    static Trees build(int depth) {
        return depth == 0 ? null : new Trees(build(depth - 1), build(depth - 1));
    }

    static int size(Trees tree) {
        return tree == null ? 0 : 1 + size(tree.left) + size(tree.right);
    }

    public static void main(String[] arguments) {
        Thread input = new Thread(() -> new Scanner(System.in).hasNext());
        input.start();
        System.out.println("ready");
        while (size(build(14)) == (1 << 14) - 1) {
            if (!input.isAlive()) {
                System.out.println("passed");
                return;
            }
        }
        System.exit(1);
    }
}
