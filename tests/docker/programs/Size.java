import com.sun.management.OperatingSystemMXBean;
import java.lang.management.ManagementFactory;

public class Size {
    public static void main(String[] arguments) {
        Runtime runtime = Runtime.getRuntime();
        long memory = ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class).getTotalMemorySize();
        System.out.printf(
            "%d CPU, %d MiB, a heap of %d MiB%n", runtime.availableProcessors(), memory >> 20, runtime.maxMemory() >> 20);
    }
}
