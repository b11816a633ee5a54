/** Keeps 60 MiB alive while it allocates 20 GiB. A JVM that sizes its heap by the machine is killed. */
public class Churn {
    public static void main(String[] arguments) {
        byte[][] alive = new byte[60][];
        for (int i = 0; i < 20 * 1024; i++) {
            alive[i % alive.length] = new byte[1 << 20];
        }
        System.out.println("finished");
    }
}
